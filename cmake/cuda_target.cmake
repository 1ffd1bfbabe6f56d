# Defines lowprec::cuda if the project has enabled CUDA: the headers, with cuBLASLt.
get_property(lowprec_languages GLOBAL PROPERTY ENABLED_LANGUAGES)
if(CUDA IN_LIST lowprec_languages AND NOT TARGET lowprec::cuda)
  # Not through FindCUDAToolkit, which in Debian 12's CMake fails on CUDA 12 and later.
  find_library(LOWPREC_CUBLASLT_LIBRARY cublasLt HINTS ${CMAKE_CUDA_COMPILER_LIBRARY_ROOT}
    PATH_SUFFIXES lib64 lib REQUIRED)
  add_library(lowprec::cuda INTERFACE IMPORTED GLOBAL)
  target_link_libraries(lowprec::cuda INTERFACE lowprec::lowprec "${LOWPREC_CUBLASLT_LIBRARY}")
  target_compile_definitions(lowprec::cuda INTERFACE LOWPREC_CUBLASLT)
  if(CMAKE_VERSION VERSION_LESS 3.25.2)  # which does not know that nvcc has C++20
    target_compile_options(lowprec::cuda INTERFACE $<$<COMPILE_LANGUAGE:CUDA>:-std=c++20>)
  else()
    target_compile_features(lowprec::cuda INTERFACE cuda_std_20)
  endif()
endif()
unset(lowprec_languages)
