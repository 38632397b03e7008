#include "analysis_text.h"

#include <fmt/core.h>

#include <algorithm>
#include <vector>

#include "analyze/units.h"
#include "base/text.h"
#include "wrap.h"

namespace sparsesync::cli {
namespace {

constexpr std::size_t kRowsShown = 5;

using Row = std::vector<std::string>;

// Figures stand to the right of their columns. The last column is for names, of any width.
std::string table(const std::vector<Row>& rows) {
  std::vector<std::size_t> widths(rows[0].size() - 1);
  for (const Row& row : rows) {
    for (std::size_t i = 0; i < widths.size(); ++i) widths[i] = std::max(widths[i], row[i].size());
  }
  std::string text;
  for (const Row& row : rows) {
    for (std::size_t i = 0; i < widths.size(); ++i)
      text += fmt::format("{:>{}}  ", row[i], widths[i]);
    text += printable(row.back()) + "\n";
  }
  return text;
}

std::string paragraph(const std::string& words) {
  return wrap(words) + "\n";
}

std::string share(const Json& value) {
  return value.is_null() ? "-" : format_share(value);
}

std::string times_smaller(double dense_bytes, double bytes) {
  return bytes == 0 ? "-" : format_ratio(dense_bytes / bytes);
}

std::string text_of_field(const Json& row, const char* key) {
  return row[key].get<std::string>();
}

// The rows that changed most, most first.
std::vector<const Json*> most_changed(const Json& rows) {
  std::vector<const Json*> sorted;
  for (const Json& row : rows) {
    if (row["changed_share"] > 0) sorted.push_back(&row);
  }
  std::stable_sort(sorted.begin(), sorted.end(), [](const Json* a, const Json* b) {
    return (*a)["changed_share"] > (*b)["changed_share"];
  });
  sorted.resize(std::min(sorted.size(), kRowsShown));
  return sorted;
}

std::string steps_part(const Json& summary) {
  std::vector<Row> rows = {{"changed", "also earlier", "unchanged tensors", "delta", "step"}};
  for (const Json& step : summary["steps"]) {
    const std::string metadata = step["metadata"].empty() ? "" : "  " + step["metadata"].dump();
    rows.push_back({share(step["changed_share"]), share(step["changed_earlier_share"]),
                    step["unchanged_tensors"].dump(), format_bytes(step["bytes"]),
                    fmt::format("{} -> {}{}", text_of_field(step, "from"),
                                text_of_field(step, "to"), metadata)});
  }
  if (summary["changed_earlier_share"].is_null()) return table(rows);
  return table(rows) +
         paragraph(fmt::format("{} of the weights that a step changed had changed in an earlier "
                               "step too. {} of all weights ever changed.",
                               share(summary["changed_earlier_share"]),
                               share(summary["steps"].back()["ever_changed_share"])));
}

std::string kinds_part(const Json& summary) {
  std::vector<Row> rows = {{"changed", "of the model", "tensors", "delta", "layer kind"}};
  for (const Json& kind : summary["kinds"]) {
    rows.push_back({share(kind["changed_share"]),
                    format_share(fraction(kind["elements"], summary["elements"])),
                    kind["tensors"].dump(), format_bytes(kind["bytes"]), kind["kind"]});
  }
  return table(rows);
}

std::string tensors_part(const Json& summary) {
  std::vector<Row> rows = {{"changed", "delta", "tensors that changed most"}};
  for (const Json* tensor : most_changed(summary["tensors"])) {
    rows.push_back(
        {share((*tensor)["changed_share"]), format_bytes((*tensor)["bytes"]), (*tensor)["name"]});
  }
  const std::vector<std::string> unchanged = summary["unchanged_tensors"];
  return (rows.size() > 1 ? table(rows) : "") +
         paragraph(fmt::format("{} of {} tensors never changed{}{}. --json and --html list all.",
                               unchanged.size(), summary["tensors"].size(),
                               unchanged.empty() ? "" : ": ", quote_some(unchanged)));
}

std::string experts_part(const Json& summary) {
  const Json& experts = summary["experts"];
  if (experts.empty()) return "";
  std::vector<Row> rows = {{"changed", "expert", "experts that changed most"}};
  for (const Json* expert : most_changed(experts)) {
    rows.push_back(
        {share((*expert)["changed_share"]), (*expert)["expert"].dump(), (*expert)["group"]});
  }
  std::vector<double> shares;
  for (const Json& expert : experts) shares.push_back(expert["changed_share"]);
  std::sort(shares.begin(), shares.end());
  return (rows.size() > 1 ? table(rows) : "") +
         fmt::format("{} of {} experts never changed. The median one changed by {}.\n",
                     std::count(shares.begin(), shares.end(), 0.0), shares.size(),
                     format_share(shares[shares.size() / 2]));
}

std::string precisions_part(const Json& summary) {
  if (summary["precisions"].empty()) return "";
  std::vector<Row> rows = {{"changed", "delta", "smaller", "the FP32 weights, rounded to"}};
  for (const Json& row : summary["precisions"]) {
    rows.push_back({share(row["changed_share"]), format_bytes(row["bytes"]),
                    times_smaller(row["dense_bytes"], row["bytes"]), row["dtype"]});
  }
  return table(rows);
}

std::string methods_part(const Json& summary) {
  const std::string bandwidth = format_bandwidth(summary["bits_per_second"]);
  std::vector<Row> rows = {{"a step", "smaller", "at " + bandwidth, "method"}};
  for (const Json& method : summary["methods"]) {
    rows.push_back({format_bytes(method["bytes"]),
                    times_smaller(summary["methods"][0]["bytes"], method["bytes"]),
                    format_seconds(method["transfer_seconds"]), method["method"]});
  }
  return table(rows) +
         paragraph(fmt::format(
             "sparsesync also encodes for {} and decodes for {}, on {} thread{} of this machine.",
             format_seconds(summary["encode_seconds"]), format_seconds(summary["decode_seconds"]),
             summary["threads"].dump(), summary["threads"] == 1 ? "" : "s"));
}

}  // namespace

std::string analysis_text(const Json& summary) {
  std::string text;
  for (const auto part :
       {steps_part, kinds_part, tensors_part, experts_part, precisions_part, methods_part}) {
    const std::string lines = part(summary);
    if (!lines.empty()) text += lines + "\n";
  }
  text += paragraph(text_of_field(summary, "verdict"));
  for (const Json& note : summary["notes"]) text += paragraph(note.get<std::string>());
  text.pop_back();
  return text;
}

}  // namespace sparsesync::cli
