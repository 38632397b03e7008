# Everything that this configuration needs in order to build.
include(${CMAKE_CURRENT_LIST_DIR}/libraries.cmake)

sparsesync_find_package(nlohmann-json3-dev nlohmann_json)
sparsesync_find_package(libcli11-dev CLI11)
find_path(BEAST_INCLUDE_DIR boost/beast/http/parser.hpp)
if(NOT BEAST_INCLUDE_DIR)
  list(APPEND sparsesync_missing libboost-dev)
endif()
if(SPARSESYNC_PYTHON)
  sparsesync_find_package(python3-dev Python 3.10 COMPONENTS Interpreter Development.Module
    ${SKBUILD_SABI_COMPONENT})
endif()
if(SPARSESYNC_DEVELOP)
  sparsesync_find_package(libgmock-dev GTest)
  sparsesync_find_library(librapidcheck-dev rapidcheck rapidcheck.h)
  sparsesync_find_library(libboost-context-dev boost_context boost/context/fiber.hpp)
endif()

if(sparsesync_missing)
  sparsesync_describe_missing(description)
  message(FATAL_ERROR "${description}")
endif()
