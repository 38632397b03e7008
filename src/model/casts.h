#pragma once

#include <memory>

#include "delta/digests.h"
#include "model/model_facts.h"

namespace sparsesync {

// Casts every float to `dtype` but those that must stay exact. Any facts must outlive the result.
DTypeChoice choose_dtypes(std::optional<DType> dtype, const ModelFacts* facts = nullptr);

// False if the dtype applies to some of the tensors, and none has it.
[[nodiscard]] bool honours_dtype(const Schema& schema, std::optional<DType> dtype);

// The float dtype that most of the cells have, of those that are not scales.
std::optional<DType> main_dtype(const std::vector<ShardInfo>& tensors);

// The tensors with Trait::kWide whose values the schema's dtypes would round.
std::vector<std::string> find_rounded(const Source& weights, const Schema& schema,
                                      const ModelFacts& facts);

// A base whose floats are cast to the dtypes that the schema has for them.
std::shared_ptr<const Source> cast_like(std::shared_ptr<const Source> base, const Schema& schema);

}  // namespace sparsesync
