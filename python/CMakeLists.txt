# The extension modules of the Python package. pip builds this folder, through scikit-build-core.
cmake_minimum_required(VERSION 3.25)
project(lowprec_python LANGUAGES CXX)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)

# The modules bring their own threads, or borrow PyTorch's.
set(LOWPREC_USE_OPENMP OFF)
set(LOWPREC_KERNELS_HAVE_CHECKPOINTS OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_CXX_FLAGS_RELEASE "-O2 -ffunction-sections -fdata-sections")
add_subdirectory(.. lowprec EXCLUDE_FROM_ALL)

option(LOWPREC_WERROR "Treat warnings in the modules as errors" OFF)

# A module is all sources in a folder of native/.
function(lowprec_add_module folder destination)
  file(GLOB sources CONFIGURE_DEPENDS native/${folder}/*.cpp)
  nanobind_add_module(_${folder} NOMINSIZE NB_SUPPRESS_WARNINGS ${sources})
  target_include_directories(_${folder} PRIVATE native)
  target_link_libraries(_${folder} PRIVATE lowprec::kernels)
  if(LOWPREC_WERROR)
    target_compile_options(_${folder} PRIVATE -Wall -Wextra -Wpedantic -Wconversion -Wshadow -Werror)
  endif()
  install(TARGETS _${folder} LIBRARY DESTINATION ${destination})
endfunction()

lowprec_add_module(arrays lowprec)
lowprec_add_module(kernels lowprec/torch)
lowprec_add_module(optimizers lowprec/torch)
