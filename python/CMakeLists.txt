# The extension modules of the Python package, and the program of `lowprec finetune`.
# pip builds this folder, through scikit-build-core.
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

# Every policy takes time to compile, so the program has those that most runs need.
set(mixed_int8 bfloat16-block_int8-master_copy-float)
set(LOWPREC_FINETUNE_POLICIES ${mixed_int8}-none ${mixed_int8}-bf16 ${mixed_int8}-int8 ${mixed_int8}-nvfp4
  bfloat16-block_int8-stochastic_update-block8-none bfloat16-as_stored-master_copy-float-none
  CACHE STRING "What `lowprec finetune` can train in, each as storage-matmul-update-state-base")
set(examples ${PROJECT_SOURCE_DIR}/../examples)
include(${examples}/finetune/offers.cmake)
finetune_offers(offers lowprec::python::threads_device ${LOWPREC_FINETUNE_POLICIES})
file(CONFIGURE OUTPUT offers.cpp CONTENT "#include \"finetune/threads_device.hpp\"\n${offers}")

find_package(Threads REQUIRED)
execute_process(COMMAND ${Python_EXECUTABLE} -c "import nlohmann_json; print(nlohmann_json.__path__[0])"
  OUTPUT_VARIABLE json OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
# The part that knows no policy spends its time in lowprec::kernels. The examples' build lints it.
add_library(finetune_main OBJECT ${examples}/finetune/main.cpp ${examples}/finetune/config.cpp
  ${examples}/common/ranks_alone.cpp)
set_target_properties(finetune_main PROPERTIES UNITY_BUILD ON EXPORT_COMPILE_COMMANDS OFF)
target_compile_options(finetune_main PRIVATE -O1)
target_include_directories(finetune_main PUBLIC native ${examples})
target_include_directories(finetune_main SYSTEM PUBLIC ${json}/include)
target_link_libraries(finetune_main PUBLIC lowprec::kernels Threads::Threads)

add_executable(finetune ${CMAKE_CURRENT_BINARY_DIR}/offers.cpp)
target_link_libraries(finetune PRIVATE finetune_main)
target_link_options(finetune PRIVATE $<IF:$<PLATFORM_ID:Darwin>,-Wl$<COMMA>-dead_strip,-Wl$<COMMA>--gc-sections>)
install(TARGETS finetune RUNTIME DESTINATION lowprec_finetune)
