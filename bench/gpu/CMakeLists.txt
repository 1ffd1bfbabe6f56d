# The longest to compile comes first.
add_executable(gpu_bench EXCLUDE_FROM_ALL llama.cu mnist.cu attention.cu products.cu bandwidth.cu main.cpp)
optimise_at(0 main.cpp)
target_include_directories(gpu_bench PRIVATE ..)
target_link_libraries(gpu_bench PRIVATE lowprec::cuda lowprec_example)
