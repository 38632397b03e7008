#pragma once

#include <string_view>

#include "base/json.h"
#include "format/records.h"
#include "sparsesync/tensor.h"

namespace sparsesync {

// A Hugging Face config.json. Where they can, the edits keep the rest of its text, which need not
// be strict JSON: Python writes Infinity.

inline constexpr const char* kConfigName = "config.json";

// Null if there is none.
Json quantization_config_in(Bytes config);
void set_quantization_config(Buffer& config, const Json& wanted);
// So that a loader's "auto" is the dtype that the weights have.
void set_config_dtype(Buffer& config, DType dtype);

}  // namespace sparsesync
