# What the tests, examples and benchmarks share. None of it reaches a project that uses lowprec.

option(LOWPREC_WERROR "Treat warnings in the project's own programs as errors" OFF)
option(LOWPREC_USE_NVCC "Build the project's own CUDA programs, if there is an nvcc" ON)

if(LOWPREC_USE_NVCC)
  include(CheckLanguage)
  check_language(CUDA)
  if(CMAKE_CUDA_COMPILER)
    set(CMAKE_CUDA_ARCHITECTURES 90a-real CACHE STRING "The GPUs to compile for")
    enable_language(CUDA)
  endif()
endif()

# Test MPI_CXX_FOUND: FindMPI defines its target even when it finds nothing.
set(MPI_CXX_SKIP_MPICXX ON CACHE BOOL "")
find_package(MPI QUIET COMPONENTS CXX)

set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)

add_library(lowprec_development INTERFACE)
target_link_libraries(lowprec_development INTERFACE lowprec::lowprec)
target_compile_options(lowprec_development INTERFACE
  "$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-Wpedantic;-Wconversion;-Wshadow>"
  "$<$<AND:$<COMPILE_LANGUAGE:CXX>,$<BOOL:${LOWPREC_WERROR}>>:-Werror>"
  # A host function in device code is otherwise only a warning, and an empty kernel.
  "$<$<COMPILE_LANGUAGE:CUDA>:--diag-error=20011,20013,20014,20015>"
  "$<$<AND:$<COMPILE_LANGUAGE:CUDA>,$<BOOL:${LOWPREC_WERROR}>>:-Werror=all-warnings>")
# With no build type, plain -O2: the flag that all published figures are for.
if(NOT CMAKE_BUILD_TYPE)
  # A target's property LOWPREC_OPTIMISE lowers it.
  set(level $<TARGET_PROPERTY:LOWPREC_OPTIMISE>)
  target_compile_options(lowprec_development INTERFACE -O$<IF:$<STREQUAL:${level},>,2,${level}>)
endif()

# GCC spends 5 to 10% of its time on collecting garbage, unless it may keep a quarter of a gigabyte.
if(CMAKE_CXX_COMPILER_ID STREQUAL GNU)
  set(quicker "$<$<COMPILE_LANGUAGE:CXX>:--param=ggc-min-heapsize=262144>")
  target_compile_options(lowprec_development INTERFACE ${quicker})
endif()
foreach(part lowprec_base_kernels lowprec_kernels)
  target_compile_options(${part} PRIVATE ${quicker}
    "$<$<BOOL:${LOWPREC_WERROR}>:-Wall;-Wextra;-Wpedantic;-Wconversion;-Wshadow;-Werror>")
endforeach()

# Mostly for files that take longer to compile than to run. A target's own flag would lose to the -O2 that it links.
function(optimise_at level)
  if(NOT CMAKE_BUILD_TYPE)
    set_source_files_properties(${ARGN} PROPERTIES COMPILE_OPTIONS -O${level})
  endif()
endfunction()

# Each is taken from the system if it is installed, and otherwise fetched.
include(FetchContent)
function(lowprec_declare name repository tag)
  FetchContent_Declare(${name}
    GIT_REPOSITORY https://github.com/${repository}.git GIT_TAG ${tag} GIT_SHALLOW ON SYSTEM
    FIND_PACKAGE_ARGS)
endfunction()
lowprec_declare(doctest doctest/doctest v2.4.11)
lowprec_declare(benchmark google/benchmark v1.8.3)
set(BENCHMARK_ENABLE_TESTING OFF)
set(BENCHMARK_ENABLE_INSTALL OFF)
set(BENCHMARK_ENABLE_WERROR OFF)
lowprec_declare(CLI11 CLIUtils/CLI11 v2.4.2)
lowprec_declare(nlohmann_json nlohmann/json v3.11.3)
FetchContent_Declare(Eigen3 GIT_REPOSITORY https://gitlab.com/libeigen/eigen.git GIT_TAG 3.4.0
  GIT_SHALLOW ON SYSTEM FIND_PACKAGE_ARGS)
