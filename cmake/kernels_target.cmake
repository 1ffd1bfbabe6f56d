# Defines lowprec::kernels: the headers, with their common kernels compiled once. An installed package
# has the sources, so it too builds them with its user's compiler and flags, and only if they are linked.
function(lowprec_add_kernels folder)
  set(sources updates.cpp optimizer.cpp layers.cpp products.cpp arrays.cpp)
  list(TRANSFORM sources PREPEND ${folder}/)
  # In two parts, so that the default demo waits only for the first.
  add_library(lowprec_base_kernels STATIC EXCLUDE_FROM_ALL ${sources})
  add_library(lowprec_kernels STATIC EXCLUDE_FROM_ALL ${folder}/transformer.cpp)
  add_library(lowprec::kernels ALIAS lowprec_kernels)
  target_link_libraries(lowprec_base_kernels PUBLIC lowprec::lowprec)
  target_link_libraries(lowprec_kernels PUBLIC lowprec_base_kernels)
  # Not for nvcc, which lacks the OpenMP flag and so has another lp::parallel.
  target_compile_definitions(lowprec_base_kernels PUBLIC $<$<COMPILE_LANGUAGE:CXX>:LOWPREC_KERNELS>)
  # Each file parses the headers anew, which only pays where there is a core for it.
  cmake_host_system_information(RESULT cores QUERY NUMBER_OF_LOGICAL_CORES)
  math(EXPR per_object "(4 + ${cores}) / ${cores}")
  set_target_properties(lowprec_base_kernels PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE ${per_object})
  # Checkpoints too, if the compiler finds nlohmann/json by itself. From 3.11 on, its versions can be
  # mixed in one program. Otherwise they are compiled where they are used.
  include(CheckCXXSourceCompiles)
  set(CMAKE_REQUIRED_QUIET ON)
  check_cxx_source_compiles("#include <fnmatch.h>
    #include <nlohmann/json_fwd.hpp>
    static_assert(NLOHMANN_JSON_VERSION_MAJOR == 3 && NLOHMANN_JSON_VERSION_MINOR >= 11, \"\");
    int main() {}" LOWPREC_KERNELS_HAVE_CHECKPOINTS)
  if(LOWPREC_KERNELS_HAVE_CHECKPOINTS)
    target_sources(lowprec_kernels PRIVATE ${folder}/checkpoints.cpp)
    target_compile_definitions(lowprec_kernels PUBLIC LOWPREC_KERNELS_HAVE_CHECKPOINTS)
  endif()
  foreach(part lowprec_base_kernels lowprec_kernels)
    set_target_properties(${part} PROPERTIES POSITION_INDEPENDENT_CODE ON)
    # So that a debug build trains at full speed.
    target_compile_options(${part} PRIVATE $<$<OR:$<CONFIG:>,$<CONFIG:Debug>>:-O2>)
  endforeach()
endfunction()
