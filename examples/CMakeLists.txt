FetchContent_MakeAvailable(CLI11 nlohmann_json)
find_package(ZLIB REQUIRED)

add_library(lowprec_example INTERFACE)
target_include_directories(lowprec_example INTERFACE .)
target_link_libraries(lowprec_example INTERFACE
  lowprec_development CLI11::CLI11 nlohmann_json::nlohmann_json ZLIB::ZLIB)
target_compile_definitions(lowprec_example INTERFACE MNIST_SAMPLE="${CMAKE_CURRENT_SOURCE_DIR}/mnist/sample")

add_library(example_ranks STATIC)
target_link_libraries(example_ranks PUBLIC lowprec_example)
if(TARGET MPI::MPI_CXX)
  target_sources(example_ranks PRIVATE common/ranks_mpi.cpp)
  target_link_libraries(example_ranks PRIVATE MPI::MPI_CXX)
else()
  target_sources(example_ranks PRIVATE common/ranks_alone.cpp)
endif()

add_executable(rounding rounding/main.cpp)
target_link_libraries(rounding PRIVATE lowprec_example)

add_library(mnist_main OBJECT mnist/main.cpp)
target_link_libraries(mnist_main PUBLIC example_ranks)
add_executable(mnist)
target_link_libraries(mnist PRIVATE mnist_main)

add_executable(policies EXCLUDE_FROM_ALL policies/main.cpp)
target_link_libraries(policies PRIVATE example_ranks)

option(LOWPREC_EXAMPLES_ON_GPU "Give the examples --device gpu, which takes nvcc minutes" ON)
if(TARGET lowprec::cuda AND LOWPREC_EXAMPLES_ON_GPU)
  target_sources(mnist PRIVATE mnist/gpu.cu)
  target_link_libraries(mnist PRIVATE lowprec::cuda)
else()
  target_sources(mnist PRIVATE mnist/no_gpu.cpp)
endif()

if(TARGET lowprec::cuda)
  add_executable(own_cuda_loop own_cuda_loop/main.cu)
  target_link_libraries(own_cuda_loop PRIVATE lowprec::cuda lowprec_development)
endif()
