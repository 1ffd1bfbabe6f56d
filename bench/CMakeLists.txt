FetchContent_MakeAvailable(Eigen3)

file(GLOB own_cases CONFIGURE_DEPENDS local/*.cpp)
add_executable(lowprec_bench steps.cpp products.cpp layers.cpp optimizers.cpp machine.cpp eigen.cpp scalars.cpp main.cpp
  ${own_cases})
# GCC 12 warns of its own intrinsics.
set_source_files_properties(eigen.cpp PROPERTIES COMPILE_OPTIONS "-O3;-march=native;-DNDEBUG;-w")
target_include_directories(lowprec_bench PRIVATE . ${PROJECT_SOURCE_DIR}/examples)
target_link_libraries(lowprec_bench PRIVATE lowprec_development lowprec::kernels Eigen3::Eigen)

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
