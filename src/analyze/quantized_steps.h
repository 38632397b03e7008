#pragma once

#include <memory>

#include "analyze/measurements.h"
#include "model/quantization_plan.h"

namespace sparsesync {

// The steps as a publisher would quantize them. Throws std::invalid_argument if it would not.
std::unique_ptr<TrainingSteps> quantize_steps(std::unique_ptr<TrainingSteps> steps,
                                              QuantizationPlan plan);

// Adds to the summary of the quantized steps how they compare with the plain ones.
void add_comparison(Json& summary, Quantization scheme, const Measurements& quantized,
                    const Measurements& plain);

}  // namespace sparsesync
