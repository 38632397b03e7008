# For tools/test_aarch64. ROOT is the unpacked /usr of the arm64 packages.
cmake_minimum_required(VERSION 3.22)
project(kernel_tests LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 20)
set(top ${CMAKE_CURRENT_SOURCE_DIR}/../..)
include(${top}/cmake/kernels.cmake)
include(${top}/cmake/embedded_kernels.cmake)

file(GLOB sources CONFIGURE_DEPENDS ${top}/src/kernels/*.cc)
foreach(layer base tensor codec format backend backend/host backend/cuda delta model ranks checkpoint)
  file(GLOB files CONFIGURE_DEPENDS ${top}/src/${layer}/*.cc)
  cmake_path(GET layer FILENAME group)
  set_source_files_properties(${files} PROPERTIES UNITY_GROUP ${group})
  list(APPEND sources ${files})
endforeach()
set(tests support/model.cc unit/digest_test.cc unit/property_test.cc unit/simd_test.cc
  unit/size_test.cc)
list(TRANSFORM tests PREPEND ${top}/tests/)
set_source_files_properties(${tests} PROPERTIES UNITY_GROUP tests)

add_executable(kernel_tests ${sources} ${embedded_kernels} ${tests})
set_target_properties(kernel_tests PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP)
target_compile_options(kernel_tests PRIVATE -O2)
# NEON is the baseline here, so the scalar target that it is compared with must be asked for.
target_compile_definitions(kernel_tests PRIVATE ${kernel_definitions} HWY_COMPILE_ALL_ATTAINABLE
  FMT_HEADER_ONLY)
target_include_directories(kernel_tests PRIVATE ${top}/include ${top}/src ${top}/tests)
target_include_directories(kernel_tests SYSTEM PRIVATE ${ROOT}/include)
target_link_directories(kernel_tests PRIVATE ${ROOT}/lib/aarch64-linux-gnu)
target_link_libraries(kernel_tests PRIVATE gtest_main gtest rapidcheck hwy -l:libzstd.a
  -l:libxxhash.a ${CMAKE_DL_LIBS})
