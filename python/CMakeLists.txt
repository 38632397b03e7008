execute_process(COMMAND "${Python_EXECUTABLE}" -m nanobind --cmake_dir
  OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE)
find_package(nanobind CONFIG REQUIRED)

file(GLOB binding_sources CONFIGURE_DEPENDS bindings/*.cc)
nanobind_add_module(_core STABLE_ABI NB_SUPPRESS_WARNINGS ${binding_sources})
set_target_properties(_core PROPERTIES
  UNITY_BUILD ${SPARSESYNC_UNITY} UNITY_BUILD_BATCH_SIZE 0)
target_link_libraries(_core PRIVATE sparsesync_command sparsesync_internal)
install(TARGETS _core LIBRARY DESTINATION sparsesync COMPONENT python EXCLUDE_FROM_ALL)
