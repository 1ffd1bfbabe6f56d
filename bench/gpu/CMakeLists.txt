add_executable(gpu_bench EXCLUDE_FROM_ALL main.cu)
target_include_directories(gpu_bench PRIVATE ..)
target_link_libraries(gpu_bench PRIVATE lowprec::cuda lowprec_example)
