# finetune_offers(RESULT DEVICE choice...): the C++ that compiles a learner for each choice, which is
# written as storage-matmul-update-state-base.
function(finetune_offers result device)
  set(code "#include \"finetune/typed_learner.hpp\"\n")
  foreach(choice IN LISTS ARGN)
    if(NOT choice MATCHES "^([^-]+-[^-]+-[^-]+-[^-]+)-(none|bf16|int8|nvfp4)$")
      message(FATAL_ERROR "${choice} is not storage-matmul-update-state-base")
    endif()
    set(policy ${CMAKE_MATCH_1})
    set(base ${CMAKE_MATCH_2})
    string(REPLACE "-" ", lowprec::" members "lowprec::${policy}")
    string(REPLACE "lowprec::float" float members "${members}")
    string(MAKE_C_IDENTIFIER ${choice} name)
    string(APPEND code "const finetune::offer<finetune::policy<${members}>, finetune::bases::${base}, ${device}>\n"
      "  with_${name}(\"${policy}\", \"${base}\");\n")
  endforeach()
  set(${result} "${code}" PARENT_SCOPE)
endfunction()
