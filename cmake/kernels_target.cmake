# Defines lowprec::kernels: the headers, with their common kernels compiled once. An installed package
# has the sources, so it too builds them with its user's compiler and flags, and only if they are linked.
function(lowprec_add_kernels folder)
  set(sources products.cpp layers.cpp arrays.cpp optimizer.cpp updates.cpp)
  list(TRANSFORM sources PREPEND ${folder}/)
  add_library(lowprec_kernels STATIC EXCLUDE_FROM_ALL ${sources})
  add_library(lowprec::kernels ALIAS lowprec_kernels)
  set_target_properties(lowprec_kernels PROPERTIES POSITION_INDEPENDENT_CODE ON)
  target_link_libraries(lowprec_kernels PUBLIC lowprec::lowprec)
  # Not for nvcc, which lacks the OpenMP flag and so has another lp::parallel.
  target_compile_definitions(lowprec_kernels PUBLIC $<$<COMPILE_LANGUAGE:CXX>:LOWPREC_KERNELS>)
  # So that a debug build trains at full speed.
  target_compile_options(lowprec_kernels PRIVATE $<$<OR:$<CONFIG:>,$<CONFIG:Debug>>:-O2>)
endfunction()
