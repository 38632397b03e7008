#pragma once

#include "base/json.h"
#include "sparsesync/tensor.h"

namespace sparsesync {

// A Hugging Face config.json, which need not be strict JSON: Python writes Infinity and NaN.

inline constexpr const char* kConfigName = "config.json";

// Both take a config that cannot be parsed to say nothing. The first then gives null.
Json quantization_config_in(Bytes config);
[[nodiscard]] bool denies_ties(Bytes config);

// Null removes it. Throws CorruptError if the config cannot be parsed.
void set_quantization_config(Buffer& config, const Json& wanted);
// So that a loader's "auto" is the dtype that the weights have. The rest of the text stays.
void set_config_dtype(Buffer& config, DType dtype);

}  // namespace sparsesync
