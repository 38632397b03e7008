file(GLOB command_sources CONFIGURE_DEPENDS *.cc)
list(FILTER command_sources EXCLUDE REGEX "main\\.cc$")
add_library(sparsesync_command STATIC ${command_sources})
set_target_properties(sparsesync_command PROPERTIES
  UNITY_BUILD ${SPARSESYNC_UNITY} UNITY_BUILD_BATCH_SIZE 0)
target_include_directories(sparsesync_command PUBLIC .)
target_link_libraries(sparsesync_command PUBLIC sparsesync PRIVATE sparsesync_internal CLI11::CLI11)

add_executable(sparsesync_main main.cc)
set_target_properties(sparsesync_main PROPERTIES OUTPUT_NAME sparsesync)
target_link_libraries(sparsesync_main PRIVATE sparsesync_command)
