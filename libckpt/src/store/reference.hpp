#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "fs/file_system.hpp"
#include "retention/decide.hpp"

namespace ckpt::internal {

// A checkpoint as a user names it: a step, an id, a path, "latest" or "best". Our own runs and other tools'
// both resolve it here. Each looks up ids and paths by itself.
class Reference {
 public:
  // Ignores white space around the text, trailing slashes, and the case of the keywords.
  explicit Reference(std::string_view text);

  const std::string& text() const { return text_; }  // As it was typed.
  const std::string& name() const { return name_; }
  const std::string& lowercase_name() const { return lowercase_name_; }
  bool is_latest() const { return lowercase_name_ == "latest"; }
  bool is_best() const { return lowercase_name_ == "best"; }

  // "100", "000100" and "step-00000100" all give 100.
  std::optional<std::int64_t> step() const;

  // Returns whether it is "latest", "best" or a number, and so is unlikely to be meant as a path.
  bool is_keyword_or_step() const;

  // Returns the positions that a keyword or a step selects from one live line, which is given oldest first.
  // Only a step can select more than one.
  std::vector<std::size_t> select(std::span<const Candidate> line, const Retention& policy) const;

  [[noreturn]] void fail_not_found(const Path& directory) const;

 private:
  std::string text_;
  std::string name_;
  std::string lowercase_name_;
};

}  // namespace ckpt::internal
