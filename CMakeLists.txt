cmake_minimum_required(VERSION 3.22)
project(sparsesync VERSION 0.1.0 LANGUAGES CXX)

option(SPARSESYNC_PYTHON "Build the Python extension" OFF)
option(SPARSESYNC_DEVELOP "Add the tests, fuzzers and benchmarks" OFF)
option(SPARSESYNC_UNITY "Compile a folder at a time, which takes a third as long" ON)
set(SPARSESYNC_SANITIZE "" CACHE STRING "Passed to -fsanitize=, such as address,undefined")

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)

include(cmake/dependencies.cmake)
include(cmake/kernels.cmake)
include(cmake/embedded_kernels.cmake)

if(SPARSESYNC_SANITIZE)
  add_compile_options(-fsanitize=${SPARSESYNC_SANITIZE} -fno-sanitize-recover=all -g1)
  add_compile_definitions(_GLIBCXX_ASSERTIONS)
  add_link_options(-fsanitize=${SPARSESYNC_SANITIZE})
endif()

# What the project's own targets share, and its users do not see.
add_library(sparsesync_internal INTERFACE)
target_include_directories(sparsesync_internal INTERFACE src)
target_compile_options(sparsesync_internal INTERFACE
  -Wall -Wextra -Wshadow -Wno-missing-field-initializers
  # These misfire inside libstdc++ when GCC optimises.
  $<$<CXX_COMPILER_ID:GNU>:-Wno-restrict -Wno-stringop-overflow -Wno-array-bounds
                           -Wno-maybe-uninitialized>)
target_compile_definitions(sparsesync_internal INTERFACE ${kernel_definitions}
  SPARSESYNC_VERSION="${PROJECT_VERSION}")
target_link_libraries(sparsesync_internal INTERFACE fmt::fmt nlohmann_json::nlohmann_json)

file(GLOB library_sources CONFIGURE_DEPENDS src/*/*.cc src/backend/*/*.cc)
add_library(sparsesync STATIC ${library_sources} ${embedded_kernels})
set_target_properties(sparsesync PROPERTIES UNITY_BUILD ${SPARSESYNC_UNITY} UNITY_BUILD_MODE GROUP)
foreach(source ${library_sources})
  string(REGEX MATCH "[^/]+/[^/]+$" path ${source})
  cmake_path(GET path PARENT_PATH folder)
  if(folder STREQUAL kernels)
    # Highway compiles each kernel's file repeatedly.
  elseif(SPARSESYNC_SANITIZE)
    # Most of the time goes to instrumenting the same standard templates in each unit.
    set_source_files_properties(${source} PROPERTIES UNITY_GROUP library)
  else()
    set_source_files_properties(${source} PROPERTIES UNITY_GROUP ${folder})
  endif()
endforeach()
add_library(sparsesync::sparsesync ALIAS sparsesync)
target_include_directories(sparsesync PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>)
target_include_directories(sparsesync SYSTEM PRIVATE ${BEAST_INCLUDE_DIR})
target_compile_features(sparsesync PUBLIC cxx_std_20)
target_link_libraries(sparsesync
  PUBLIC Threads::Threads
  PRIVATE $<BUILD_INTERFACE:sparsesync_internal> fmt::fmt hwy::hwy CURL::libcurl sparsesync::zstd
    sparsesync::xxhash ${CMAKE_DL_LIBS})

add_subdirectory(cli)
if(PROJECT_IS_TOP_LEVEL)
  include(cmake/install.cmake)
endif()
if(SPARSESYNC_PYTHON)
  add_subdirectory(python)
endif()
if(SPARSESYNC_DEVELOP)
  add_subdirectory(tests/emulator)
  add_subdirectory(tests EXCLUDE_FROM_ALL)
  add_library(read_limit MODULE EXCLUDE_FROM_ALL benchmarks/read_limit.cc)
  target_compile_options(read_limit PRIVATE -march=native)
  add_executable(publish_and_follow EXCLUDE_FROM_ALL examples/cmake_project/publish_and_follow.cc)
  target_link_libraries(publish_and_follow PRIVATE sparsesync)
endif()
