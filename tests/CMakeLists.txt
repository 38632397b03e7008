add_library(test_options INTERFACE)
target_include_directories(test_options INTERFACE .)
target_link_libraries(test_options INTERFACE sparsesync sparsesync_internal)
# Tests spend their time in the library, and compile three times as fast like this.
target_compile_options(test_options INTERFACE $<$<NOT:$<BOOL:$<TARGET_PROPERTY:IS_OPTIMIZED>>>:-O0>)

if(NOT SPARSESYNC_SANITIZE)
  set_source_files_properties(support/model.cc PROPERTIES COMPILE_OPTIONS -O2)
endif()

function(add_test_program name)
  add_executable(${name} ${ARGN} support/model.cc)
  target_link_libraries(${name} PRIVATE test_options)
  set_target_properties(${name} PROPERTIES UNITY_BUILD ${SPARSESYNC_UNITY})
endfunction()

set(fuzz_sources fuzz/targets.cc fuzz/network_targets.cc fuzz/device_targets.cc support/placed.cc)
file(GLOB test_sources CONFIGURE_DEPENDS unit/*.cc backends/*.cc streams/*.cc)
add_test_program(sparsesync_tests ${test_sources} support/faulty_disk.cc ${fuzz_sources})
target_link_libraries(sparsesync_tests PRIVATE GTest::gtest_main sparsesync::rapidcheck sparsesync_emulator)
foreach(call open opendir pwrite fsync rename renameat2 link unlink flock)
  target_link_options(sparsesync_tests PRIVATE -Wl,--wrap=${call})
endforeach()

file(GLOB simulator_sources CONFIGURE_DEPENDS simulation/*.cc)
add_test_program(sparsesync_simulator ${simulator_sources})
# Optimized, because the linker takes its copies of the templates that it shares with the library.
set_target_properties(sparsesync_simulator PROPERTIES UNITY_BUILD_BATCH_SIZE 0 IS_OPTIMIZED ON)
target_link_libraries(sparsesync_simulator PRIVATE GTest::gtest_main)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS simulation/thread_calls.cc)
file(STRINGS simulation/thread_calls.cc wrapped REGEX "^WRAP")
list(TRANSFORM wrapped REPLACE "^WRAP.([^,]+).*" "-Wl,--wrap=\\1")
target_link_options(sparsesync_simulator PRIVATE ${wrapped})

add_test_program(sparsesync_thread_tests
  streams/threads_test.cc streams/async_test.cc streams/pipeline_test.cc streams/relay_test.cc
  streams/ranks_test.cc streams/follower_test.cc streams/operator_test.cc)
target_link_libraries(sparsesync_thread_tests PRIVATE GTest::gtest_main)

add_test_program(sparsesync_fuzzer fuzz/fuzzer.cc ${fuzz_sources})
target_link_libraries(sparsesync_fuzzer PRIVATE sparsesync_emulator)
target_link_options(sparsesync_fuzzer PRIVATE -fsanitize=fuzzer)

# tests/python/test_released.py compiles it. The target gives clang-tidy its flags.
add_library(released_headers OBJECT released/headers.cc)
target_link_libraries(released_headers PRIVATE sparsesync)

add_test_program(make_golden golden/make_golden.cc)
