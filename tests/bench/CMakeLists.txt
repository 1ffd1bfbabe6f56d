set(python $<IF:$<BOOL:${LOWPREC_PEER_PYTHON}>,${LOWPREC_PEER_PYTHON},${Python3_EXECUTABLE}> -B)
add_test(NAME bench COMMAND ${python} ${CMAKE_CURRENT_SOURCE_DIR}/harness_test.py)

# It is not fetched here, because a GPU's check configures the tests without a network.
find_package(benchmark QUIET)
if(NOT benchmark_FOUND)
  skip_test(bench.cases "No Google Benchmark")
  return()
endif()

# The suite's two programs, unoptimised and in one piece, which builds several times faster. A user's
# policy stands in for the presets' training steps.
set(bench ${PROJECT_SOURCE_DIR}/bench)
file(GLOB function_cases CONFIGURE_DEPENDS ${bench}/ops/*.cpp)
add_library(tested_cases OBJECT ${function_cases} ${bench}/machine.cpp ${bench}/optimizers.cpp ${bench}/registry.cpp
  ${bench}/checkpoints.cpp own_policy.cpp)
set_target_properties(tested_cases PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
target_include_directories(tested_cases PUBLIC ${bench} ${PROJECT_SOURCE_DIR}/examples)
target_link_libraries(tested_cases PUBLIC lowprec_development lowprec::kernels nlohmann_json::nlohmann_json)
add_executable(tested_micro ${bench}/micro.cpp)
target_link_libraries(tested_micro PRIVATE tested_cases benchmark::benchmark)
add_executable(tested_turns ${bench}/turns.cpp)
target_link_libraries(tested_turns PRIVATE tested_cases)
# clang-tidy reaches the same files through bench/CMakeLists.txt.
set_target_properties(tested_cases tested_micro tested_turns PROPERTIES LOWPREC_OPTIMISE 0 EXPORT_COMPILE_COMMANDS OFF)

add_test(NAME bench.cases COMMAND ${python} ${CMAKE_CURRENT_SOURCE_DIR}/cases_test.py)
set_property(TEST bench.cases PROPERTY ENVIRONMENT
  MICRO=$<TARGET_FILE:tested_micro> TURNS=$<TARGET_FILE:tested_turns> OMP_WAIT_POLICY=passive)
