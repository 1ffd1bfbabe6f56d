FetchContent_MakeAvailable(doctest nlohmann_json Eigen3)
find_package(Python3 REQUIRED COMPONENTS Interpreter)

add_custom_target(full) # the programs that only `ctest -C full` runs

add_library(test_main OBJECT main.cpp)
target_include_directories(test_main PUBLIC . ${PROJECT_SOURCE_DIR}/examples)
target_link_libraries(test_main PUBLIC lowprec_development doctest::doctest nlohmann_json::nlohmann_json)
target_compile_definitions(test_main PUBLIC TESTS_FOLDER="${CMAKE_CURRENT_SOURCE_DIR}")

# Stands in for tests that a missing package leaves out.
function(skip_test name reason)
  message(STATUS "${reason}: ${name} is skipped")
  add_test(NAME ${name} COMMAND ${CMAKE_COMMAND} -E echo "skipped: ${reason}")
  set_tests_properties(${name} PROPERTIES SKIP_REGULAR_EXPRESSION "^skipped")
endfunction()

# test_on_each_instruction_set(NAME PROGRAM argument...): skipped for those that the CPU lacks.
function(test_on_each_instruction_set name program)
  set(sets portable avx2 avx2_vnni avx512 avx512_vnni avx512_bf16 amx)
  if(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
    set(sets neon neon_dot neon_mmla)
  endif()
  foreach(isa ${sets})
    add_test(NAME ${name}.${isa} COMMAND ${program} ${ARGN})
    set_tests_properties(${name}.${isa} PROPERTIES SKIP_RETURN_CODE 77 SKIP_REGULAR_EXPRESSION "^skipped"
      ENVIRONMENT "LOWPREC_ISA=${isa};OMP_WAIT_POLICY=passive")
  endforeach()
endfunction()

# Files that share kernels are compiled, and linted, together.
set(op_cases ops/attention_shift_test.cpp ops/attention_test.cpp ops/block_int16_test.cpp ops/block_int8_test.cpp ops/blocks_test.cpp ops/conv_test.cpp ops/elementwise_test.cpp ops/fill_test.cpp
  ops/fresh_noise_test.cpp ops/int8_operand_test.cpp ops/linear_test.cpp ops/losses_test.cpp
  ops/batch_norm_test.cpp ops/column_sums_test.cpp ops/low_rank_test.cpp ops/embedding_test.cpp ops/pool_test.cpp
  ops/formats_test.cpp ops/gemm_test.cpp ops/norm_test.cpp ops/pointwise_test.cpp ops/prepacked_test.cpp ops/quantize_test.cpp
  ops/doubles_test.cpp ops/reductions_test.cpp ops/round_to_test.cpp)
set(training_cases interop/export_test.cpp interop/foreign_files_test.cpp interop/format_test.cpp interop/hub_test.cpp interop/pytorch_test.cpp
  nn/arithmetic_test.cpp nn/attention_test.cpp nn/cross_entropy_test.cpp nn/fp8_test.cpp nn/language_model_test.cpp nn/own_layer_test.cpp nn/layers_test.cpp nn/block_recipes_test.cpp nn/lora_test.cpp nn/norms_test.cpp
  nn/counted_rows_test.cpp nn/residual_stream_test.cpp
  nn/pytorch_test.cpp nn/saved_forward_test.cpp nn/sequential_test.cpp nn/tied_test.cpp nn/training_test.cpp nn/transformer_test.cpp ops/scaled_test.cpp
  train/adafactor_test.cpp train/block8_test.cpp train/checkpoint_test.cpp train/diagnostics_test.cpp
  train/groups_test.cpp train/muon_test.cpp train/optimizer_test.cpp train/quantizer_test.cpp train/rules_test.cpp
  train/saved_settings_test.cpp train/scaler_test.cpp train/tensor_rule_test.cpp train/updates_test.cpp train/decision_test.cpp train/written_weights_test.cpp)
set(host_cases core/view_test.cpp cpu/attention_test.cpp cpu/huge_test.cpp cpu/plan_test.cpp cpu/profile_test.cpp cpu/stand_in_test.cpp cpu/threads_test.cpp
  interop/safetensors_test.cpp ops/sparse_loss_test.cpp
  number/basic_float_test.cpp number/cast_test.cpp number/lane_math_test.cpp number/stochastic_test.cpp)
find_path(DLPACK_INCLUDE_DIR dlpack/dlpack.h)
if(DLPACK_INCLUDE_DIR AND NOT CMAKE_CROSSCOMPILING)
  list(APPEND host_cases interop/dlpack_test.cpp)
else()
  skip_test(dlpack "No DLPack")
endif()
set(host_training_cases cpu/steps_test.cpp manual_test.cpp misuse/allocation_test.cpp misuse/arguments_test.cpp
  nn/guard_test.cpp nn/int8_linear_test.cpp nn/sparse_loss_test.cpp)
set_source_files_properties(${op_cases} ${host_cases} PROPERTIES UNITY_GROUP ops)
set_source_files_properties(${training_cases} ${host_training_cases} PROPERTIES UNITY_GROUP training)

add_executable(cpu_training_tests ${training_cases} ${host_training_cases} support/allocations.cpp)
add_executable(cpu_op_tests ${op_cases} ${host_cases} core/worker_pool_test.cpp support/allocations.cpp)
foreach(program cpu_training_tests cpu_op_tests)
  set_target_properties(${program} PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP)
  target_link_libraries(${program} PRIVATE test_main)
  test_on_each_instruction_set(${program} ${program} --test-suite-exclude=long)
endforeach()
target_link_libraries(cpu_training_tests PRIVATE lowprec::kernels)
if(NOT CMAKE_BUILD_TYPE STREQUAL Sanitized) # where nothing else needs that library
  target_link_libraries(cpu_op_tests PRIVATE lowprec::kernels)
  add_test(NAME cpu_training_tests.long COMMAND cpu_training_tests --test-suite=long)
endif()
optimise_at(0 ${CMAKE_CURRENT_BINARY_DIR}/CMakeFiles/cpu_training_tests.dir/Unity/unity_training_cxx.cxx)
add_test(NAME cpu_op_tests.native COMMAND cpu_op_tests --test-suite-exclude=long CONFIGURATIONS native)
set_tests_properties(cpu_op_tests.native PROPERTIES ENVIRONMENT OMP_WAIT_POLICY=passive)
test_on_each_instruction_set(cpu_op_tests.long cpu_op_tests --test-suite=long CONFIGURATIONS full)

if(OpenMP_CXX_FOUND)
  add_test(NAME cpu_bound_threads COMMAND cpu_op_tests "--test-case=a bound worker*" --no-skip)
  set_tests_properties(cpu_bound_threads PROPERTIES ENVIRONMENT OMP_PROC_BIND=spread TIMEOUT 60
    SKIP_REGULAR_EXPRESSION "skipped: threads")
endif()

add_test(NAME empty_selection_fails COMMAND cpu_op_tests "--test-case=no such case")
set_tests_properties(empty_selection_fails PROPERTIES WILL_FAIL ON)

add_executable(every_format_tests EXCLUDE_FROM_ALL ops/formats_test.cpp)
set_target_properties(every_format_tests PROPERTIES EXPORT_COMPILE_COMMANDS OFF)
target_compile_definitions(every_format_tests PRIVATE TEST_EVERY_COMBINATION)
target_link_libraries(every_format_tests PRIVATE test_main)
add_dependencies(full every_format_tests)
test_on_each_instruction_set(every_format_tests every_format_tests CONFIGURATIONS full)

if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64")
  add_executable(wide_tiles_tests EXCLUDE_FROM_ALL cpu/wide_tiles_test.cpp)
  set_target_properties(wide_tiles_tests PROPERTIES EXPORT_COMPILE_COMMANDS OFF)
  target_link_libraries(wide_tiles_tests PRIVATE test_main)
  add_dependencies(full wide_tiles_tests)
  add_test(NAME wide_tiles_tests COMMAND wide_tiles_tests CONFIGURATIONS full)
  set_tests_properties(wide_tiles_tests PROPERTIES SKIP_RETURN_CODE 77 ENVIRONMENT LOWPREC_ISA=avx512_bf16)
endif()

# The scalar types, beside MPFR, Eigen and the compiler's own.
find_library(MPFR_LIBRARY mpfr)
find_path(MPFR_INCLUDE_DIR mpfr.h)
if(MPFR_LIBRARY AND MPFR_INCLUDE_DIR)
  add_executable(number_tests number/arithmetic_test.cpp number/formats_test.cpp number/math_test.cpp
    number/runtime_format_test.cpp number/scalar_codec_test.cpp number/text_test.cpp interop/builtin_types_test.cpp interop/eigen_test.cpp)
  set_target_properties(number_tests PROPERTIES UNITY_BUILD ON)
  optimise_at(1 ${CMAKE_CURRENT_BINARY_DIR}/CMakeFiles/number_tests.dir/Unity/unity_0_cxx.cxx)
  target_include_directories(number_tests SYSTEM PRIVATE ${MPFR_INCLUDE_DIR})
  target_link_libraries(number_tests PRIVATE test_main ${MPFR_LIBRARY} Eigen3::Eigen)
  add_test(NAME number_tests COMMAND number_tests --test-suite-exclude=long)
  add_test(NAME number_tests.long COMMAND number_tests --test-suite=long CONFIGURATIONS full)
else()
  skip_test(number_tests "No MPFR")
endif()

add_library(plain_build OBJECT flags/plain.cpp)
target_compile_features(plain_build PRIVATE cxx_std_20)
target_include_directories(plain_build PRIVATE . ${PROJECT_SOURCE_DIR}/include)
add_executable(flag_tests flags/fast_math_test.cpp)
target_include_directories(flag_tests BEFORE PRIVATE ${PROJECT_SOURCE_DIR}/single_include)
target_compile_options(flag_tests PRIVATE -ffast-math)
target_link_options(flag_tests PRIVATE -ffast-math)
target_link_libraries(flag_tests PRIVATE plain_build test_main)
test_on_each_instruction_set(flag_tests flag_tests)

# Plain loops over scalars, under the flags that users build them with.
add_test(NAME vectorised COMMAND Python3::Interpreter -B ${CMAKE_CURRENT_SOURCE_DIR}/flags/vectorised_test.py
  ${CMAKE_CXX_COMPILER} ${CMAKE_CXX_COMPILER_ID})

add_executable(net_with_headers adoption/net.cpp)
add_executable(net_with_kernels adoption/net.cpp)
target_link_libraries(net_with_headers PRIVATE lowprec_development)
target_link_libraries(net_with_kernels PRIVATE lowprec_development lowprec::kernels)
test_on_each_instruction_set(same_bits ${CMAKE_COMMAND} -DFIRST=$<TARGET_FILE:net_with_headers>
  -DSECOND=$<TARGET_FILE:net_with_kernels> -P ${CMAKE_CURRENT_SOURCE_DIR}/adoption/same_output.cmake)

add_library(beside_macros OBJECT flags/macros.cpp)
optimise_at(0 flags/macros.cpp)
target_link_libraries(beside_macros PRIVATE lowprec_development nlohmann_json::nlohmann_json)

# The manual's whole programs. They run for an instant, so they are not optimised.
file(GLOB pages CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/docs/*.md ${PROJECT_SOURCE_DIR}/README.md)
set(extract ${PROJECT_SOURCE_DIR}/scripts/extract_programs.py)
add_custom_command(OUTPUT manual/all.cpp COMMAND Python3::Interpreter -B ${extract} manual DEPENDS ${extract} ${pages})
add_executable(manual_programs manual/all.cpp)
set_target_properties(manual_programs PROPERTIES EXPORT_COMPILE_COMMANDS OFF)
optimise_at(0 ${CMAKE_CURRENT_BINARY_DIR}/manual/all.cpp)
target_link_libraries(manual_programs PRIVATE lowprec_development lowprec::kernels nlohmann_json::nlohmann_json)
add_test(NAME manual COMMAND manual_programs)

add_test(NAME wrong_types COMMAND Python3::Interpreter ${CMAKE_CURRENT_SOURCE_DIR}/misuse/wrong_types_test.py
  ${CMAKE_CXX_COMPILER})

if(LOWPREC_BUILD_EXAMPLES)
  add_test(NAME optional_packages COMMAND Python3::Interpreter
    ${CMAKE_CURRENT_SOURCE_DIR}/cmake/optional_packages_test.py ${CMAKE_COMMAND} ${CMAKE_BINARY_DIR})
endif()

add_executable(concurrency_tests EXCLUDE_FROM_ALL core/worker_pool_test.cpp cpu/concurrency_test.cpp)
target_link_libraries(concurrency_tests PRIVATE test_main)
add_test(NAME concurrency_tests COMMAND concurrency_tests CONFIGURATIONS threads)

add_executable(resave interop/resave.cpp)
optimise_at(0 interop/resave.cpp)
target_link_libraries(resave PRIVATE lowprec_development lowprec::kernels nlohmann_json::nlohmann_json)
set(LOWPREC_PEER_PYTHON "" CACHE FILEPATH "A Python with safetensors, ml_dtypes, gfloat, Matplotlib and what finetune needs")
if(LOWPREC_PEER_PYTHON)
  set(trade ${LOWPREC_PEER_PYTHON} ${CMAKE_CURRENT_SOURCE_DIR}/interop/safetensors_test.py)
  add_test(NAME safetensors COMMAND ${trade})
  add_test(NAME safetensors.long COMMAND ${trade} -k large CONFIGURATIONS full)
  set_property(TEST safetensors safetensors.long PROPERTY ENVIRONMENT RESAVE=$<TARGET_FILE:resave>)
  set_property(TEST safetensors.long APPEND PROPERTY ENVIRONMENT MODEL_BYTES=1000000000)

  add_library(peers MODULE interop/peers.cpp)
  target_link_libraries(peers PRIVATE lowprec_development)
  add_test(NAME peers COMMAND ${LOWPREC_PEER_PYTHON} ${CMAKE_CURRENT_SOURCE_DIR}/interop/peers_test.py)
  set_property(TEST peers PROPERTY ENVIRONMENT PEERS=$<TARGET_FILE:peers>)
else()
  skip_test(peers "No LOWPREC_PEER_PYTHON")
endif()

add_subdirectory(bench)

add_test(NAME gpu_check COMMAND Python3::Interpreter -B ${CMAKE_CURRENT_SOURCE_DIR}/scripts/gpu_check_test.py)

# Runs a program as several ranks, each with one thread.
function(test_on_ranks program ranks)
  add_test(NAME ${program}.${ranks} COMMAND ${MPIEXEC_EXECUTABLE} ${MPIEXEC_NUMPROC_FLAG} ${ranks}
    $<TARGET_FILE:${program}> ${ARGN})
  set_tests_properties(${program}.${ranks} PROPERTIES TIMEOUT 300 RUN_SERIAL ON SKIP_RETURN_CODE 77
    ENVIRONMENT OMP_WAIT_POLICY=passive)
endfunction()

if(MPI_CXX_FOUND AND MPIEXEC_EXECUTABLE)
  add_library(ranks_support INTERFACE)
  target_include_directories(ranks_support INTERFACE .)
  target_link_libraries(ranks_support INTERFACE lowprec_development doctest::doctest MPI::MPI_CXX)
  add_executable(ranks_tests interop/ranks_test.cpp)
  optimise_at(0 interop/ranks_test.cpp)
  target_link_libraries(ranks_tests PRIVATE ranks_support lowprec::kernels)
  test_on_ranks(ranks_tests 2)
  test_on_ranks(ranks_tests 3)
else()
  skip_test(ranks_tests "No MPI")
endif()

# test_example(NAME SCRIPT PROGRAM word... [WITH argument...]): the script finds the program's command in EXAMPLE.
function(test_example name script)
  cmake_parse_arguments(PARSE_ARGV 2 given "" "" "PROGRAM;WITH")
  add_test(NAME ${name} COMMAND Python3::Interpreter ${PROJECT_SOURCE_DIR}/tests/examples/${script}_test.py ${given_WITH})
  list(JOIN given_PROGRAM "|" program)
  set_tests_properties(${name} PROPERTIES RUN_SERIAL ON
    ENVIRONMENT "EXAMPLE=${program};MPIRUN=$<$<BOOL:${MPI_CXX_FOUND}>:${MPIEXEC_EXECUTABLE}>;PYTHONDONTWRITEBYTECODE=1")
endfunction()

if(TARGET mnist)
  add_library(all_examples_code OBJECT examples/all.cpp)
  optimise_at(1 examples/all.cpp)
  target_include_directories(all_examples_code PRIVATE .)
  target_link_libraries(all_examples_code PUBLIC example_command lowprec::kernels Eigen3::Eigen)
  add_executable(all_examples)
  target_link_libraries(all_examples PRIVATE all_examples_code)
  foreach(name mnist charlm resnet analog own_loop)
    test_example(examples.${name} ${name} PROGRAM $<TARGET_FILE:all_examples> ${name})
  endforeach()
  test_example(examples.policies policies PROGRAM $<TARGET_FILE:policies> WITH CONFIGURATIONS full)
  add_dependencies(full policies)

  add_executable(finetune_policies examples/finetune.cpp)
  optimise_at(0 examples/finetune.cpp)
  target_link_libraries(finetune_policies PRIVATE finetune_main)
  if(LOWPREC_PEER_PYTHON)
    foreach(name finetune finetune_data finetune_files finetune_run)
      add_test(NAME examples.${name} COMMAND ${LOWPREC_PEER_PYTHON} -B ${CMAKE_CURRENT_SOURCE_DIR}/examples/${name}_test.py)
      set_tests_properties(examples.${name} PROPERTIES
        ENVIRONMENT "LOWPREC_FINETUNE_PROGRAM=$<TARGET_FILE:finetune_policies>;HAS_MPI=$<$<BOOL:${MPI_CXX_FOUND}>:1>")
    endforeach()
    set_target_properties(embed PROPERTIES EXCLUDE_FROM_ALL OFF)
    add_test(NAME examples.embed COMMAND ${LOWPREC_PEER_PYTHON} -B ${CMAKE_CURRENT_SOURCE_DIR}/examples/embed_test.py)
    set_tests_properties(examples.embed PROPERTIES ENVIRONMENT EMBED=$<TARGET_FILE:embed>)
  else()
    skip_test(examples.finetune "No LOWPREC_PEER_PYTHON")
  endif()
  add_executable(resnet18 EXCLUDE_FROM_ALL pretrained/resnet18.cpp)
  target_link_libraries(resnet18 PRIVATE lowprec_example lowprec::kernels)
  add_test(NAME examples.rounding COMMAND Python3::Interpreter ${CMAKE_CURRENT_SOURCE_DIR}/examples/rounding_test.py)
  set_tests_properties(examples.rounding PROPERTIES ENVIRONMENT ROUNDING=$<TARGET_FILE:rounding>)
  if(TARGET solve)
    test_example(examples.solve solve PROGRAM $<TARGET_FILE:solve>)
  else()
    skip_test(examples.solve "No OpenBLAS or no CHOLMOD")
  endif()
endif()

if(TARGET torch_on_cpu)
  add_executable(libtorch_tests EXCLUDE_FROM_ALL interop/libtorch_test.cpp)
  optimise_at(0 interop/libtorch_test.cpp)
  target_link_libraries(libtorch_tests PRIVATE test_main lowprec::kernels torch_on_cpu)
  add_test(NAME libtorch COMMAND libtorch_tests CONFIGURATIONS libtorch)
  test_example(libtorch.example libtorch PROGRAM $<TARGET_FILE:libtorch_example> WITH CONFIGURATIONS libtorch)
endif()

if(TARGET lowprec::cuda)
  add_executable(nvidia_tests number/nvidia_test.cpp interop/cuda_types_test.cpp)
  # From CUDA 13 on, Thrust has a folder of its own.
  list(TRANSFORM CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES APPEND /cccl OUTPUT_VARIABLE cccl)
  file(CONFIGURE OUTPUT thrust_on_cpu.cpp CONTENT "#include \"thrust_and_cub/main.cu\"\n")
  add_executable(thrust_on_cpu thrust_on_cpu.cpp)
  target_include_directories(thrust_on_cpu PRIVATE ${PROJECT_SOURCE_DIR}/examples)
  target_link_libraries(thrust_on_cpu PRIVATE lowprec_development)
  add_test(NAME examples.thrust_on_cpu COMMAND thrust_on_cpu)
  foreach(program nvidia_tests thrust_on_cpu)
    target_include_directories(${program} SYSTEM PRIVATE ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES} ${cccl})
    target_compile_definitions(${program} PRIVATE THRUST_DEVICE_SYSTEM=THRUST_DEVICE_SYSTEM_CPP)
  endforeach()
  target_link_libraries(nvidia_tests PRIVATE test_main)
  add_test(NAME nvidia_tests COMMAND nvidia_tests --test-suite-exclude=long)
  add_test(NAME nvidia_tests.long COMMAND nvidia_tests --test-suite=long CONFIGURATIONS full)
  set_tests_properties(nvidia_tests.long PROPERTIES RUN_SERIAL ON)
endif()

add_subdirectory(cuda)
