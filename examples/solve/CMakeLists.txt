find_library(OPENBLAS_LIBRARY openblas)
find_path(OPENBLAS_INCLUDE_DIR openblas_config.h)
find_library(CHOLMOD_LIBRARY cholmod)
find_path(CHOLMOD_INCLUDE_DIR cholmod.h PATH_SUFFIXES suitesparse)
if(NOT OPENBLAS_LIBRARY OR NOT OPENBLAS_INCLUDE_DIR OR NOT CHOLMOD_LIBRARY OR NOT CHOLMOD_INCLUDE_DIR)
  return()
endif()

add_executable(solve main.cpp)
target_include_directories(solve SYSTEM PRIVATE ${OPENBLAS_INCLUDE_DIR} ${CHOLMOD_INCLUDE_DIR})
target_link_libraries(solve PRIVATE lowprec_example lowprec_base_kernels ${OPENBLAS_LIBRARY} ${CHOLMOD_LIBRARY})
# conda-forge's OpenBLAS needs the newer runtimes that lie beside it, and finds them when it runs.
target_link_options(solve PRIVATE $<$<PLATFORM_ID:Linux>:LINKER:--allow-shlib-undefined>)
