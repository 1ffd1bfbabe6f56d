FetchContent_MakeAvailable(Eigen3 benchmark nlohmann_json)

# Both programs run these. Files that share kernels are compiled together, and two groups keep two cores busy.
file(GLOB own_cases CONFIGURE_DEPENDS local/*.cpp)
file(GLOB function_cases CONFIGURE_DEPENDS ops/*.cpp)
add_library(bench_cases OBJECT optimizers.cpp ${function_cases} machine.cpp steps.cpp layers.cpp checkpoints.cpp
  scalars.cpp scalars_native.cpp registry.cpp ${own_cases})
set_source_files_properties(scalars_native.cpp PROPERTIES COMPILE_OPTIONS "-O3;-march=native;-w")
set_target_properties(bench_cases PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP)
set_source_files_properties(${function_cases} machine.cpp PROPERTIES UNITY_GROUP functions)
set_source_files_properties(optimizers.cpp steps.cpp layers.cpp checkpoints.cpp PROPERTIES UNITY_GROUP training)
target_include_directories(bench_cases PUBLIC . ${PROJECT_SOURCE_DIR}/examples)
target_link_libraries(bench_cases PUBLIC lowprec_development lowprec::kernels Eigen3::Eigen
  nlohmann_json::nlohmann_json)

add_executable(lowprec_micro micro.cpp)
target_link_libraries(lowprec_micro PRIVATE bench_cases benchmark::benchmark)

# The table's program, which alone has the peers.
add_executable(lowprec_bench eigen.cpp turns.cpp)
# GCC 12 warns of its own intrinsics.
set_source_files_properties(eigen.cpp PROPERTIES COMPILE_OPTIONS "-O3;-march=native;-DNDEBUG;-w")
target_link_libraries(lowprec_bench PRIVATE bench_cases)

# examples/libtorch defines this target.
if(TARGET torch_on_cpu)
  add_executable(libtorch_bench EXCLUDE_FROM_ALL libtorch.cpp turns.cpp registry.cpp machine.cpp)
  target_link_libraries(libtorch_bench PRIVATE lowprec_development lowprec::kernels torch_on_cpu)
endif()

find_package(dnnl 3 CONFIG QUIET)
if(dnnl_FOUND)
  target_sources(lowprec_bench PRIVATE onednn.cpp)
  target_link_libraries(lowprec_bench PRIVATE DNNL::dnnl)
  # conda-forge's build needs the newer C++ runtime that lies beside it, and finds it when it runs.
  target_link_options(lowprec_bench PRIVATE LINKER:--allow-shlib-undefined)
endif()

find_library(OPENBLAS_LIBRARY openblas)
find_path(OPENBLAS_INCLUDE_DIR openblas_config.h)
if(OPENBLAS_LIBRARY AND OPENBLAS_INCLUDE_DIR)
  target_sources(lowprec_bench PRIVATE openblas.cpp)
  target_include_directories(lowprec_bench SYSTEM PRIVATE ${OPENBLAS_INCLUDE_DIR})
  target_link_libraries(lowprec_bench PRIVATE ${OPENBLAS_LIBRARY})
endif()

find_library(GGML_CPU_LIBRARY ggml-cpu)
find_library(GGML_BASE_LIBRARY ggml-base)
find_path(GGML_INCLUDE_DIR ggml-cpu.h)
if(GGML_CPU_LIBRARY AND GGML_BASE_LIBRARY AND GGML_INCLUDE_DIR AND OpenMP_CXX_FOUND)
  target_sources(lowprec_bench PRIVATE ggml.cpp)
  target_include_directories(lowprec_bench SYSTEM PRIVATE ${GGML_INCLUDE_DIR})
  target_link_libraries(lowprec_bench PRIVATE ${GGML_CPU_LIBRARY} ${GGML_BASE_LIBRARY})
  target_link_options(lowprec_bench PRIVATE LINKER:--allow-shlib-undefined)
endif()
