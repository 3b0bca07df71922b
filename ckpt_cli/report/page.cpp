#include "page.hpp"

#include <algorithm>
#include <cstdint>
#include <map>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "../describe.hpp"
#include "api/text.hpp"
#include "html.hpp"

namespace ckpt::cli {
namespace {

constexpr std::size_t most_rows = 500;

constexpr std::string_view page_head = R"(<!doctype html>
<html lang="en"><head><meta charset="utf-8"><meta name="viewport" content="width=device-width">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<style>
:root { color-scheme: light dark; --faint: #8884; --quiet: #7b818a }
body { font: 14px system-ui, sans-serif; max-width: 960px; margin: 20px auto; padding: 0 16px }
h1 { font-size: 22px; margin: 0; overflow-wrap: anywhere }
h2 { font-size: 15px; margin: 0 auto 0 0; overflow-wrap: anywhere }
figure, section { margin: 18px 0 0; min-width: 0; overflow-x: auto }
figcaption, dl { display: flex; flex-wrap: wrap; gap: 4px 14px; align-items: baseline }
dl { gap: 8px 36px; margin: 14px 0 } dd { margin: 0; font-size: 19px }
dt, th, figcaption span, .none { color: var(--quiet); font-size: 12px; font-weight: normal }
.pairs { display: grid; grid-template-columns: repeat(auto-fit, minmax(min(380px, 100%), 1fr)); gap: 0 16px }
table { border-collapse: collapse; width: 100%; margin-top: 6px; font-variant-numeric: tabular-nums }
td, th { text-align: left; padding: 3px 14px 3px 0; border-bottom: 1px solid var(--faint); white-space: nowrap }
td:last-child { white-space: normal; overflow-wrap: anywhere; width: 100% }
svg text { font-size: 11px; fill: var(--quiet) } .grid { stroke: var(--faint) }
.curve, .mark path { fill: none; stroke: currentColor; stroke-width: 1.5; stroke-linecap: round; stroke-linejoin: round }
.mark text { fill: currentColor; font-size: 13px } .restart path { stroke-dasharray: 2 4 }
.c0, .minor { color: #2a7ad4 } .c1, .major { color: #1c9c6b } .c2, .emergency { color: #e08a00 }
.c3, .restart { color: #9160d6 } .c4 { color: #c4579b } .c5 { color: #12a3b4 }
.spike { color: #e0393e } .abandoned { color: #9aa0a8 } .pruned { opacity: .25 }
.skipped { color: #e0393e33; fill: currentColor }
</style>
)";

using Row = std::vector<std::string>;

std::string table_section(std::string_view title, const Row& headings, const std::vector<Row>& rows) {
  const auto cells = [](std::string_view tag, const Row& row) {
    std::string html = "<tr>";
    for (const std::string& cell : row) html += fmt::format("<{0}>{1}</{0}>", tag, html_text(cell));
    return html + "</tr>\n";
  };
  const std::size_t shown = std::min(rows.size(), most_rows);
  std::string html =
      fmt::format("<section><h2>{}{}</h2><table>{}", title,
                  shown < rows.size() ? fmt::format(", the last {} of {}", shown, rows.size()) : "",
                  cells("th", headings));
  for (const Row& row : std::span(rows).last(shown)) html += cells("td", row);
  return html + "</table></section>\n";
}

std::string headline(const RunRecord& run) {
  double run_seconds = 0, saving_seconds = 0;
  for (const internal::Attempt& attempt : run.history.attempts()) {
    run_seconds += attempt.run_seconds;
    saving_seconds += attempt.saving_seconds;
  }
  std::uint64_t bytes = 0;
  for (const CheckpointInfo& info : run.checkpoints) bytes += info.bytes - info.shared_bytes;
  const auto count = [&](std::string_view name) {
    return std::to_string(
        std::ranges::count(run.events, name, [](const auto& it) { return internal::text_in(it, "event"); }));
  };
  const auto latest =
      std::find_if(run.checkpoints.rbegin(), run.checkpoints.rend(), [](const auto& it) { return it.live; });
  const std::vector<internal::Point> loss = run.history.live_loss();
  std::string html = "<dl>";
  const auto add = [&](std::string_view name, const std::string& value) {
    html += fmt::format("<div><dt>{}</dt><dd>{}</dd></div>", name, value);
  };
  add("Resumes from step", latest == run.checkpoints.rend() ? "-" : std::to_string(latest->step));
  add("Last loss", loss.empty() ? "-" : fmt::format("{:.4g}", loss.back().value));
  add("Spikes", count("spike"));
  if (count(internal::rewound_event) != "0") add("Rewinds", count(internal::rewound_event));
  add("Restarts", std::to_string(std::ranges::count_if(run.events, is_restart)));
  add("On disk", internal::format_size(bytes));
  add("Lost to saving",
      run_seconds > 0 ? fmt::format("{:.2f} s, {:.1f}%", saving_seconds, 100 * saving_seconds / run_seconds)
                      : "-");
  return html + "</dl>\n";
}

std::string disk_section(const RunRecord& run) {
  std::map<std::string, std::pair<std::size_t, std::uint64_t>> kinds;
  for (const CheckpointInfo& info : run.checkpoints) {
    auto& [count, bytes] = kinds[std::string(!info.metadata ? name_of(info.status)
                                             : info.live    ? name_of(info.metadata->kind)
                                                            : "off the live line")];
    ++count;
    bytes += info.bytes - info.shared_bytes;
  }
  std::vector<Row> rows;
  rows.reserve(kinds.size());
  for (const auto& [kind, use] : kinds)
    rows.push_back({kind, std::to_string(use.first), internal::format_size(use.second)});
  return table_section("Disk use", {"Kind", "Checkpoints", "Size, with shared files once"}, rows);
}

std::string skipped_section(const RunRecord& run) {
  std::vector<Row> rows;
  rows.reserve(run.skipped.size());
  for (const internal::Window& window : run.skipped)
    rows.push_back({std::to_string(window.step), std::to_string(window.steps), std::to_string(window.tries),
                    describe_data(window)});
  return rows.empty() ? ""
                      : table_section("Skipped data", {"After step", "Steps of data", "Tries", "Data"}, rows);
}

std::string checkpoints_section(const RunRecord& run) {
  std::vector<Row> rows;
  for (const CheckpointInfo& info : run.checkpoints) {
    const Metadata metadata = info.metadata.value_or(Metadata{});
    rows.push_back({info.id, info.metadata ? std::string(name_of(metadata.kind)) : "-",
                    metadata.loss ? fmt::format("{:.5g}", *metadata.loss) : "-",
                    internal::format_size(info.bytes), status_text(info),
                    info.problem.empty() ? metadata.reason : info.problem});
  }
  return table_section("Checkpoints", {"Id", "Kind", "Loss", "Size", "Status", "Reason"}, rows);
}

std::string events_section(const RunRecord& run) {
  std::vector<Row> rows;
  for (const internal::Json& event : run.events) {
    const auto [time, name, step, detail] = describe_event(event);
    if (name != "saved" && name != "deleted") rows.push_back({time, step, name, detail});
  }
  return table_section("Events", {"Time (UTC)", "Step", "Event", "Detail"}, rows);
}

}  // namespace

std::string report_page(const RunRecord& run) {
  return fmt::format("{0}<title>{1}</title></head>\n<body><h1>{1}</h1>\n{2}{3}{4}{5}{6}{7}</body></html>\n",
                     page_head, html_text(run.name), headline(run), charts_of(run), skipped_section(run),
                     disk_section(run), checkpoints_section(run), events_section(run));
}

}  // namespace ckpt::cli
