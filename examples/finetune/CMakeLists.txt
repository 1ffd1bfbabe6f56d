set(LOWPREC_FINETUNE_POLICIES bfloat16-block_int8-master_copy-float-none CACHE STRING
  "What the example finetune can train in, each as storage-matmul-update-state-base")
set(LOWPREC_FINETUNE_NAME finetune CACHE STRING "The name of its program")

# All that knows no policy. Its time goes into lowprec::kernels, but for reading and writing files.
add_library(finetune_main OBJECT EXCLUDE_FROM_ALL main.cpp config.cpp)
set_target_properties(finetune_main PROPERTIES UNITY_BUILD ON LOWPREC_OPTIMISE 1)
target_link_libraries(finetune_main PUBLIC example_ranks lowprec::kernels)

add_executable(finetune EXCLUDE_FROM_ALL)
set_target_properties(finetune PROPERTIES EXPORT_COMPILE_COMMANDS OFF OUTPUT_NAME ${LOWPREC_FINETUNE_NAME})
target_link_libraries(finetune PRIVATE finetune_main)

include(offers.cmake)
function(offer choice device header suffix)
  finetune_offers(offers examples::${device}_device ${choice})
  set(source ${CMAKE_CURRENT_BINARY_DIR}/${choice}.${suffix})
  file(CONFIGURE OUTPUT ${source} CONTENT "#include \"${header}\"\n${offers}")
  target_sources(finetune PRIVATE ${source})
endfunction()

foreach(choice IN LISTS LOWPREC_FINETUNE_POLICIES)
  offer(${choice} cpu common/example.hpp cpp)
  if(TARGET lowprec::cuda AND LOWPREC_EXAMPLES_ON_GPU)
    offer(${choice} gpu common/on_gpu.cuh cu)
    target_link_libraries(finetune PRIVATE lowprec::cuda)
  endif()
endforeach()
