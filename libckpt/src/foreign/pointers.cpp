#include "foreign/pointers.hpp"

#include <algorithm>
#include <cctype>
#include <charconv>
#include <cstdint>
#include <initializer_list>
#include <utility>

#include "foreign/series.hpp"
#include "formats/text/units.hpp"

namespace ckpt::internal {
namespace {

constexpr std::uint64_t max_pointer_bytes = 16 << 10;
constexpr std::size_t nowhere = std::string_view::npos;

bool is_letter(char it) { return std::isalpha(static_cast<unsigned char>(it)) != 0; }
bool is_digit(char it) { return it >= '0' && it <= '9'; }
bool is_in_tag(char it) { return is_letter(it) || is_digit(it) || it == '_' || it == '-'; }

std::vector<std::string> words_in(std::string_view name) {
  std::vector<std::string> words(1);
  for (const char character : lowercase(name)) {
    if (is_letter(character)) {
      words.back() += character;
    } else {
      words.emplace_back();
    }
  }
  std::erase(words, "");
  return words;
}

bool has_word(std::string_view name, std::initializer_list<std::string_view> words) {
  return std::ranges::any_of(words_in(name),
                             [&](const std::string& it) { return std::ranges::count(words, it) > 0; });
}

bool is_for_resuming(std::string_view name) {
  return has_word(name, {"last", "latest", "newest", "current", "resume"}) && !has_word(name, {"best"});
}

// The extension rules out logs, which may name every checkpoint. Some tools add a rank, as in
// last_checkpoint.rank_0.
bool may_be_pointer(const Path& name) {
  const std::string extension = name.extension();
  return (is_for_resuming(name.native()) || has_word(name.native(), {"best"}) ||
          name.stem() == "checkpoint") &&
         (extension.empty() || is_digit(extension.back()) ||
          has_word(extension, {"txt", "json", "yaml", "yml", "symlink"}));
}

// A file such as last_heartbeat may be empty or private for good, and must not stop every prune.
bool is_surely_pointer(const Path& name) {
  return name.stem() == "latest" || has_word(name.native(), {"checkpoint", "checkpointed", "ckpt"});
}

// A name with any other word, such as last_eval.txt or last_uploaded_checkpoint, suggests that the file
// records something other than where to resume.
bool says_only_where_to_resume(std::string_view name) {
  return is_for_resuming(name) && std::ranges::all_of(words_in(name), [](const std::string& it) {
           return is_for_resuming(it) ||
                  has_word(it, {"checkpoint", "checkpointed", "ckpt", "model",   "weights",   "saved", "from",
                                "path",       "file",         "name", "tag",     "iteration", "iter",  "step",
                                "epoch",      "rank",         "txt",  "symlink", "pt",        "pth"});
         });
}

// Returns where `name` starts in the text, if the whole text is that name or a path that ends in it.
std::size_t find_as_path(std::string_view text, std::string_view name) {
  constexpr std::string_view slashes = "/\\";
  std::string_view path = trim(text);
  path = path.substr(0, path.find_last_not_of(slashes) + 1);
  if (!path.ends_with(name)) return nowhere;
  const std::string_view folder = path.substr(0, path.size() - name.size());
  // A folder's name may have a space, but one before the first slash is more likely from a sentence.
  const bool is_path = folder.empty() || (slashes.find(folder.back()) != nowhere &&
                                          folder.find_first_of(slashes) < folder.find_first_of(" \t"));
  return is_path ? static_cast<std::size_t>(path.data() - text.data()) + folder.size() : nowhere;
}

// Returns where the text last has `name` as a whole, and not as a part of a longer name.
std::size_t find_whole(std::string_view text, std::string_view name) {
  const auto continues = [&](std::size_t at) {
    return at < text.size() && (is_in_tag(text[at]) || text[at] == '.');
  };
  for (std::size_t at = text.rfind(name); at != nowhere; at = at == 0 ? nowhere : text.rfind(name, at - 1)) {
    if ((at == 0 || !continues(at - 1)) && !continues(at + name.size())) return at;
  }
  return nowhere;
}

bool has_name_of(std::string_view text, const ForeignItem& item) {
  return std::ranges::any_of(item.names, [&](const std::string& name) {
    return find_whole(text, name) != nowhere || find_whole(text, stem_of(name)) != nowhere;
  });
}

struct NumberInText {
  std::int64_t value = 0;
  std::size_t start = 0;
  std::size_t size = 0;
};

bool is_tag(std::string_view text) { return std::ranges::all_of(trim(text), is_in_tag); }

// Returns the numbers that may count steps: the one that ends a tag, and any behind a word such as "step".
std::vector<NumberInText> counts_in(std::string_view text) {
  std::vector<NumberInText> counts;
  for (std::size_t start = 0, end = 0; start < text.size(); start = std::max(end, start + 1)) {
    if (!is_digit(text[start])) continue;
    std::int64_t value = 0;
    const auto [stop, error] = std::from_chars(text.data() + start, text.data() + text.size(), value);
    end = static_cast<std::size_t>(stop - text.data());
    const bool ends_tag = trim(text.substr(end)).empty() && is_tag(text);
    if (error == std::errc() && (ends_tag || announces_progress(text.substr(0, start))))
      counts.push_back({value, start, end - start});
  }
  return counts;
}

}  // namespace

std::vector<Pointer> read_pointers(const Context& context) {
  std::vector<Pointer> pointers;
  for (const std::string& name : context.fs->list(context.directory)) {
    if (!may_be_pointer(name)) continue;
    Pointer pointer{name};
    try {
      const auto status = context.fs->status(context.directory / name);
      if (!status || status->type != FileType::regular || status->size > max_pointer_bytes) continue;
      pointer.text = read_file(*context.fs, context.directory / name, max_pointer_bytes).value_or("");
      if (pointer.text.find('\0') != nowhere) continue;  // This may be a link to a small checkpoint.
      // Tools empty the file before they write it again.
      if (pointer.text.empty() && may_be_written(status->modified, context.now()))
        pointer.problem = "it is empty, and may be being written";
    } catch (const Error& error) {
      pointer.problem = error.what();
    }
    if (pointer.problem.empty() || is_surely_pointer(name)) pointers.push_back(std::move(pointer));
  }
  std::ranges::sort(pointers, {}, &Pointer::name);
  return pointers;
}

bool is_resumed_from(const Pointer& pointer) {
  return says_only_where_to_resume(pointer.name) && (pointer.is_link || is_surely_pointer(pointer.name));
}

std::vector<Pointer> read_resume_links(const Context& context) {
  std::vector<Pointer> links;
  for (const std::string& name : context.fs->list(context.directory)) {
    const Path target =
        says_only_where_to_resume(name) ? context.fs->read_link(context.directory / name) : Path();
    if (!target.empty()) links.push_back({.name = name, .text = target, .is_link = true});
  }
  std::ranges::sort(links, {}, &Pointer::name);
  return links;
}

std::vector<std::size_t> named_by(std::string_view text, std::span<const ForeignItem> items) {
  std::vector<std::size_t> found;
  const auto look_for = [&](const auto& is_named) {
    for (const bool is_live : {true, false}) {
      if (!found.empty()) return;
      for (std::size_t position = 0; position < items.size(); ++position) {
        if (items[position].info.live == is_live && is_named(items[position])) found.push_back(position);
      }
    }
  };
  const std::vector<NumberInText> counts = counts_in(text);
  const auto has_count = [&](std::optional<std::int64_t> count) {
    return count && std::ranges::count(counts, *count, &NumberInText::value) > 0;
  };
  look_for([&](const ForeignItem& it) { return has_name_of(text, it); });
  look_for([&](const ForeignItem& it) { return has_count(it.info.step); });
  look_for([&](const ForeignItem& it) {
    return has_count(it.stated_step) || (it.place.first > 0 && has_count(it.place.first));
  });
  return found;
}

std::optional<std::string> redirected(const Pointer& pointer, const ForeignItem& from,
                                      const ForeignItem& to) {
  std::string text = pointer.text;
  if (!says_only_where_to_resume(pointer.name) || trim(text).find_first_of("\n\"") != nowhere)
    return std::nullopt;
  std::string old_name = from.info.path.filename(), new_name = to.info.path.filename();
  // Each rank may have a pointer to its own file.
  for (std::size_t position = 0; position < from.ranks.size(); ++position) {
    if (!from.ranks[position] || from.is_llmc() || find_as_path(text, from.names[position]) == nowhere)
      continue;
    const auto twin = std::ranges::find(to.ranks, from.ranks[position]);
    if (twin == to.ranks.end()) return std::nullopt;
    old_name = from.names[position];
    new_name = to.names[static_cast<std::size_t>(twin - to.ranks.begin())];
  }
  if (const std::size_t at = find_as_path(text, old_name); at != nowhere)
    return text.replace(at, old_name.size(), new_name);
  if (const std::size_t at = find_as_path(text, stem_of(old_name)); at != nowhere)
    return text.replace(at, stem_of(old_name).size(), stem_of(new_name));
  // A number may equal a step by chance, so here the file's name must also show that it names a checkpoint.
  const std::vector<NumberInText> counts = counts_in(text);
  if (pointer.is_link || !is_surely_pointer(pointer.name) || !is_tag(text) || counts.size() != 1 ||
      counts[0].value != from.info.step)
    return std::nullopt;
  const std::string_view label = trim(std::string_view(text).substr(0, counts[0].start));
  if (!label.empty() && !announces_progress(label)) return std::nullopt;
  const std::size_t width = text[counts[0].start] == '0' ? counts[0].size : 1;
  return text.replace(counts[0].start, counts[0].size, fmt::format("{:0{}}", to.info.step, width));
}

}  // namespace ckpt::internal
