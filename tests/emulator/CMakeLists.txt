file(GLOB sources CONFIGURE_DEPENDS *.cc)
add_library(sparsesync_emulator SHARED ${sources})
target_link_libraries(sparsesync_emulator PRIVATE sparsesync_internal sparsesync::boost_context)
# Kernels read the same memory as cells and as groups of them.
target_compile_options(sparsesync_emulator PRIVATE -fno-strict-aliasing)
install(TARGETS sparsesync_emulator LIBRARY DESTINATION sparsesync COMPONENT emulator EXCLUDE_FROM_ALL)
