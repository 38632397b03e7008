#include "analysis_text.h"
#include "analyze/checkpoint_steps.h"
#include "analyze/measure.h"
#include "analyze/quantized_steps.h"
#include "analyze/stream_steps.h"
#include "analyze/summary.h"
#include "analyze/units.h"
#include "base/fail.h"
#include "base/folder.h"
#include "base/raw.h"
#include "checkpoint/listing.h"
#include "http/url.h"
#include "publish/fitter.h"
#include "verbs.h"

namespace sparsesync::cli {
namespace {

struct AnalyzeArguments : StoreArguments {
  std::vector<std::string> paths;
  std::string bandwidth = "1Gbit";
  std::optional<std::string> html;
  std::optional<DType> dtype;
  std::optional<Quantization> quantize;
  std::vector<std::string> quantize_skip;
  std::optional<std::uint64_t> last;
  LoadRenderer load_renderer;
};

// It is made before the long part, so that whatever could stop it does so at once.
class HtmlReport {
 public:
  HtmlReport(fs::path path, const LoadRenderer& load_renderer) : path_(std::move(path)) {
    // In "--html step-*", the first checkpoint would be overwritten.
    const std::string extension = lower_case(path_.extension().string());
    if ((extension != ".html" && extension != ".htm") || is_folder(path_)) {
      fail<std::invalid_argument>("--html takes a file name that ends in .html, not {}",
                                  quote_path(path_));
    }
    if (!load_renderer) {
      fail<UnsupportedError>(
          "--html needs the command that comes with the Python package, and its 'report' extra.");
    }
    render_ = load_renderer();
    make_folders(folder_of(path_));
    const DraftFile proof_of_access(folder_of(path_));
  }

  void write(const Json& summary) const {
    replace_file(path_, bytes_of(render_(json_line(summary))), folder_of(path_));
  }

 private:
  fs::path path_;
  Renderer render_;
};

std::unique_ptr<TrainingSteps> open_steps(const AnalyzeArguments& arguments, Console& console) {
  const std::vector<std::string>& paths = arguments.paths;
  const auto store = std::find_if(paths.begin(), paths.end(), [](const std::string& path) {
    return !scheme_of(path).empty() || holds_stream(path);
  });
  if (store == paths.end()) {
    if (arguments.base || !arguments.store_options.empty()) {
      if (paths.size() == 1 && !is_present(paths[0])) fail_io("open", paths[0], ENOENT);
      fail<std::invalid_argument>(
          "--base and --store-option are for a STORE. Name a base first among the checkpoints");
    }

    std::vector<fs::path> found;
    found.reserve(paths.size());
    // One path alone is a folder of checkpoints, which no hub has.
    for (const std::string& path : paths)
      found.emplace_back(paths.size() > 1 ? arguments.locate(path) : path);
    return open_checkpoint_steps(std::move(found), arguments.last);
  }
  if (paths.size() > 1) {
    fail<std::invalid_argument>("{} is a store. Name it alone, or name only local checkpoints",
                                quote(*store));
  }
  return open_stream_steps(open_named_store(*store, arguments),
                           {arguments.base, arguments.temporary_folder(), arguments.last},
                           Deadline(console.call()));
}

void run_analyze(const AnalyzeArguments& arguments, Console& console) {
  std::optional<HtmlReport> report;
  if (arguments.html) report.emplace(*arguments.html, arguments.load_renderer);
  warn_of_shell_order(arguments.paths, console);
  const auto measure_steps = [&](const std::unique_ptr<TrainingSteps>& steps) {
    const std::optional<DType> dtype =
        dtype_for({.dtype = arguments.dtype, .quantize = arguments.quantize});
    return measure(*steps,
                   {dtype, arguments.temporary_folder(), arguments.threads, console.call()});
  };
  std::unique_ptr<TrainingSteps> steps = open_steps(arguments, console);
  if (arguments.quantize)
    steps = quantize_steps(std::move(steps), {*arguments.quantize, arguments.quantize_skip});
  const Measurements run = measure_steps(steps);
  Json summary = summarize(run, {parse_bandwidth(arguments.bandwidth).value(), arguments.threads});
  if (arguments.quantize)
    add_comparison(summary, *arguments.quantize, run,
                   measure_steps(open_steps(arguments, console)));
  console.print(summary, analysis_text(summary));
  if (report) report->write(summary);
}

}  // namespace

void add_analyze(Verbs& verbs, LoadRenderer load_renderer) {
  const auto [verb, arguments] =
      verbs.add("analyze", "Measure what deltas would save on a run", run_analyze);
  arguments.load_renderer = std::move(load_renderer);
  add_path(verb, "RUN", arguments.paths,
           "Checkpoints, oldest first, or the folder that holds them, or a STORE")
      ->required();
  verb.add_option("--bandwidth", arguments.bandwidth,
                  "The link to the workers, such as 100Mbit or 1.5GB/s (default: 1Gbit)")
      ->check(bandwidth())
      ->type_name("SPEED");
  add_path(verb, "--html", arguments.html, "Also write a report with plots, as one file");
  add_dtype(verb, arguments.dtype, "Measure float tensors as if cast to this");
  add_quantize(verb, arguments.quantize, arguments.quantize_skip,
               "Measure the linear layers as FP8");
  add_number(verb, "--last", arguments.last, "Measure only the newest steps", 1);
  add_store_options(verb, arguments);
  add_base(verb, arguments);
  add_cache_dir(verb, arguments);
}

}  // namespace sparsesync::cli
