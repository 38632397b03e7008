# Finds what the library links, for the build and for the installed package. Debian's names for
# whatever is absent collect in sparsesync_missing, so that one message can give them all.

macro(sparsesync_find_package package)
  find_package(${ARGN} QUIET)
  if(NOT ${ARGV1}_FOUND)
    list(APPEND sparsesync_missing ${package})
  endif()
endmacro()

# Makes the target sparsesync::NAME. Shared, because Debian's libzstd.a does not link into a
# Python extension.
function(sparsesync_find_library package name header)
  find_library(SPARSESYNC_${name}_LIBRARY ${name})
  find_path(SPARSESYNC_${name}_INCLUDE_DIR ${header})
  if(NOT SPARSESYNC_${name}_LIBRARY OR NOT SPARSESYNC_${name}_INCLUDE_DIR)
    set(sparsesync_missing ${sparsesync_missing} ${package} PARENT_SCOPE)
  elseif(NOT TARGET sparsesync::${name})
    add_library(sparsesync::${name} UNKNOWN IMPORTED)
    set_target_properties(sparsesync::${name} PROPERTIES
      IMPORTED_LOCATION "${SPARSESYNC_${name}_LIBRARY}"
      INTERFACE_INCLUDE_DIRECTORIES "${SPARSESYNC_${name}_INCLUDE_DIR}")
  endif()
endfunction()

function(sparsesync_describe_missing result)
  list(JOIN sparsesync_missing " " packages)
  # CMake does not wrap a line that starts with a space.
  set(${result}
    "sparsesync needs libraries that are missing. On Debian or Ubuntu:\n  apt install ${packages}\n"
    PARENT_SCOPE)
endfunction()

set(sparsesync_missing)
sparsesync_find_package(libc6-dev Threads)
sparsesync_find_package(libhwy-dev hwy)
sparsesync_find_package(libfmt-dev fmt)
sparsesync_find_package(libcurl4-openssl-dev CURL)
sparsesync_find_library(libzstd-dev zstd zstd.h)
sparsesync_find_library(libxxhash-dev xxhash xxhash.h)
