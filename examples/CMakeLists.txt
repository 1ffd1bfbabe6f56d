FetchContent_MakeAvailable(CLI11 nlohmann_json Eigen3)
find_package(ZLIB REQUIRED)
find_package(Iconv REQUIRED)

add_library(lowprec_example INTERFACE)
target_include_directories(lowprec_example INTERFACE .)
target_link_libraries(lowprec_example INTERFACE
  lowprec_development CLI11::CLI11 nlohmann_json::nlohmann_json ZLIB::ZLIB Iconv::Iconv)
target_compile_definitions(lowprec_example INTERFACE MNIST_SAMPLE="${CMAKE_CURRENT_SOURCE_DIR}/mnist/sample"
  OWN_HEADERS="${PROJECT_SOURCE_DIR}/single_include/lowprec/lowprec.hpp")

add_executable(rounding rounding/main.cpp)
target_link_libraries(rounding PRIVATE lowprec_example)

if(TARGET lowprec::cuda)
  foreach(name own_cuda_loop thrust_and_cub)
    add_executable(${name} ${name}/main.cu)
    target_link_libraries(${name} PRIVATE lowprec::cuda lowprec_development)
  endforeach()
endif()

# What the training examples share.
add_library(example_ranks STATIC)
target_link_libraries(example_ranks PUBLIC lowprec_example)
if(MPI_CXX_FOUND)
  target_sources(example_ranks PRIVATE common/ranks_mpi.cpp)
  target_link_libraries(example_ranks PRIVATE MPI::MPI_CXX)
else()
  target_sources(example_ranks PRIVATE common/ranks_alone.cpp)
endif()
add_library(example_command STATIC common/command.cpp common/files.cpp)
target_link_libraries(example_command PUBLIC example_ranks lowprec_base_kernels)
optimise_at(0 common/command.cpp common/files.cpp common/ranks_mpi.cpp common/ranks_alone.cpp)

option(LOWPREC_EXAMPLES_ON_GPU "Give the examples --device gpu, which takes nvcc minutes" ON)
set(recipes current mx blockwise nvfp4) # the policies that follow the presets
set(LOWPREC_EXAMPLES_RECIPES ${recipes} CACHE STRING "What the examples offer as --fp8-recipe, besides delayed")

# A source for each policy. The seven presets are joined into as many objects as there are cores,
# because each object compiles again what they share.
cmake_host_system_information(RESULT cores QUERY NUMBER_OF_LOGICAL_CORES)
math(EXPR presets_per_object "(6 + ${cores}) / ${cores}")
set(presets common/main.cpp)
foreach(policy RANGE 1 10)
  set(source ${CMAKE_CURRENT_BINARY_DIR}/policy${policy}.cpp)
  file(CONFIGURE OUTPUT ${source} CONTENT
    "#include EXAMPLE_HEADER\nconst examples::on_cpu<examples::EXAMPLE, ${policy}> policy${policy};\n")
  if(policy LESS 7)
    list(APPEND presets ${source})
  else()
    list(APPEND others ${source})
  endif()
endforeach()
set_source_files_properties(${others} PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)

# The same for the GPU, where CMake joins none.
foreach(policy RANGE 10)
  set(source ${CMAKE_CURRENT_BINARY_DIR}/gpu_policy${policy}.cu)
  file(CONFIGURE OUTPUT ${source} CONTENT "#include \"common/on_gpu.cuh\"\n#include EXAMPLE_HEADER
const examples::on_device<examples::EXAMPLE, ${policy}, examples::gpu_device> gpu_policy${policy};\n")
  if(policy LESS 7)
    list(APPEND gpu_presets ${source})
  else()
    list(APPEND gpu_others ${source})
  endif()
endforeach()

# Each is built only when asked for.
foreach(name mnist policies charlm resnet analog own_loop)
  add_executable(${name} EXCLUDE_FROM_ALL ${presets})
  set_target_properties(${name} PROPERTIES EXPORT_COMPILE_COMMANDS OFF
    UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE ${presets_per_object})
  set(on_gpu ${gpu_presets})
  foreach(recipe source gpu_source IN ZIP_LISTS recipes others gpu_others)
    if(recipe IN_LIST LOWPREC_EXAMPLES_RECIPES OR name STREQUAL policies)
      target_sources(${name} PRIVATE ${source})
      list(APPEND on_gpu ${gpu_source})
    endif()
  endforeach()
  target_compile_definitions(${name} PRIVATE EXAMPLE=${name} EXAMPLE_HEADER="${name}/example.hpp")
  target_link_libraries(${name} PRIVATE example_command)
  # The default demo needs only the first part of the library, and does not wait for the second.
  if(LOWPREC_EXAMPLES_RECIPES OR NOT name STREQUAL mnist)
    target_link_libraries(${name} PRIVATE lowprec::kernels)
  endif()
  if(name STREQUAL own_loop)
    target_link_libraries(${name} PRIVATE Eigen3::Eigen)
  elseif(TARGET lowprec::cuda AND LOWPREC_EXAMPLES_ON_GPU)
    target_sources(${name} PRIVATE ${on_gpu})
    target_link_libraries(${name} PRIVATE lowprec::cuda)
  endif()
endforeach()

# Under the presets, its steps run in lowprec::kernels, so the code around them need not be slow to build.
set_target_properties(mnist PROPERTIES LOWPREC_OPTIMISE 1)
optimise_at(2 ${others})

add_executable(embed EXCLUDE_FROM_ALL embed/main.cpp)
target_link_libraries(embed PRIVATE lowprec_example lowprec::kernels)

add_subdirectory(finetune)
add_subdirectory(libtorch)
add_subdirectory(solve)
