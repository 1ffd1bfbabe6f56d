# PyTorch's own CMake package would ask for a CUDA toolkit, which this program does not use.
set(LOWPREC_TORCH_DIR "" CACHE PATH "A folder with libtorch's include/ and lib/")
if(NOT LOWPREC_TORCH_DIR)
  return()
endif()

add_library(torch_on_cpu INTERFACE)
target_include_directories(torch_on_cpu SYSTEM INTERFACE
  ${LOWPREC_TORCH_DIR}/include ${LOWPREC_TORCH_DIR}/include/torch/csrc/api/include)
target_link_directories(torch_on_cpu INTERFACE ${LOWPREC_TORCH_DIR}/lib)
target_link_libraries(torch_on_cpu INTERFACE torch_cpu c10)
target_link_options(torch_on_cpu INTERFACE $<$<PLATFORM_ID:Linux>:LINKER:--allow-shlib-undefined>)

add_executable(libtorch_example EXCLUDE_FROM_ALL main.cpp)
set_target_properties(libtorch_example PROPERTIES OUTPUT_NAME libtorch LOWPREC_OPTIMISE 1)
target_link_libraries(libtorch_example PRIVATE lowprec_example lowprec::kernels torch_on_cpu)
