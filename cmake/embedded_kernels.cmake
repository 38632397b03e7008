# Sets embedded_kernels to a source file with the text of the CUDA kernels and of all that they
# include, which NVRTC compiles at run time.
function(sparsesync_embed_kernels output)
  set(root ${CMAKE_CURRENT_FUNCTION_LIST_DIR}/../src)
  set(waiting backend/cuda/kernels/entries.h backend/cuda/kernels/standard.h)
  set(done)
  set(entries "")
  while(waiting)
    list(POP_FRONT waiting name)
    if(name IN_LIST done)
      continue()
    endif()
    list(APPEND done ${name})
    set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${root}/${name})
    file(READ ${root}/${name} text)
    string(APPEND entries "{\"${name}\", R\"source(${text})source\"},\n")
    string(REGEX MATCHALL "#include \"[^\"]+" included "${text}")
    list(TRANSFORM included REPLACE "#include \"" "")
    list(APPEND waiting ${included})
  endwhile()
  file(CONFIGURE OUTPUT ${output} @ONLY CONTENT [[
#include "backend/cuda/compiler.h"

std::span<const sparsesync::cuda::SourceFile> sparsesync::cuda::kernel_sources() {
  static constexpr SourceFile kFiles[] = {@entries@};
  return kFiles;
}
]])
endfunction()

set(embedded_kernels ${CMAKE_CURRENT_BINARY_DIR}/embedded_kernels.cc)
sparsesync_embed_kernels(${embedded_kernels})
