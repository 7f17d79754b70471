// The entries of a safetensors header, which may be a hundred thousand, as views.
//
// It takes only sound headers as tools write them: no escapes in names, no further fields, and tensors that
// fill the file exactly. For any other it answers None. io/safetensors.py then parses that as general JSON,
// and says what is wrong with it, if anything.
#include <algorithm>
#include <map>
#include <string_view>
#include <utility>

#include "python/common.h"

namespace fastconv::python {
namespace {

struct Unusual {};

void insist(bool condition) {
  if (!condition) throw Unusual{};
}

class Scanner {
 public:
  explicit Scanner(std::string_view text) : text_(text) {}

  bool is_at_end() { return position() == text_.size(); }

  // Of the next token.
  size_t position() {
    while (peek() == ' ' || peek() == '\n' || peek() == '\r' || peek() == '\t') ++at_;
    return at_;
  }

  std::string_view since(size_t start) const { return text_.substr(start, at_ - start); }

  bool take(char token) {
    position();
    if (peek() != token) return false;
    ++at_;
    return true;
  }

  // Calls `item` at each member of an object or a list.
  template <class Item>
  void each(char opening, char closing, Item item) {
    insist(take(opening));
    if (take(closing)) return;
    do item();
    while (take(','));
    insist(take(closing));
  }

  // As it is written, without its quotes.
  std::string_view string(bool may_escape = false) {
    insist(take('"'));
    const size_t start = at_;
    for (; peek() != '"'; ++at_) {
      insist(peek() >= ' ' && (may_escape || peek() != '\\'));
      at_ += peek() == '\\';
    }
    return text_.substr(start, at_++ - start);
  }

  std::string_view name(bool may_escape = false) {
    const std::string_view found = string(may_escape);
    insist(take(':'));
    return found;
  }

  int64_t number() {
    constexpr size_t kMostDigits = 18;
    const size_t start = position();
    int64_t value = 0;
    for (; peek() >= '0' && peek() <= '9' && at_ - start < kMostDigits; ++at_)
      value = value * 10 + peek() - '0';
    insist(at_ == start + 1 || (at_ > start && text_[start] != '0'));
    return value;
  }

 private:
  int peek() const { return at_ < text_.size() ? static_cast<unsigned char>(text_[at_]) : -1; }

  std::string_view text_;
  size_t at_ = 0;
};

struct Entry {
  std::string_view dtype, shape;  // As they are written.
  int64_t begin = -1, end = -1;
};

Entry scan_entry(Scanner& scanner) {
  Entry entry;
  scanner.each('{', '}', [&] {
    const std::string_view field = scanner.name();
    if (field == "dtype" && entry.dtype.empty()) {
      entry.dtype = scanner.string();
      insist(!entry.dtype.empty());
    } else if (field == "shape" && entry.shape.empty()) {
      const size_t start = scanner.position();
      scanner.each('[', ']', [&] { scanner.number(); });
      entry.shape = scanner.since(start);
    } else {
      insist(field == "data_offsets" && entry.begin < 0 && scanner.take('['));
      entry.begin = scanner.number();
      insist(scanner.take(','));
      entry.end = scanner.number();
      insist(scanner.take(']'));
    }
  });
  insist(!entry.dtype.empty() && !entry.shape.empty() && entry.begin >= 0);
  return entry;
}

// Only finds its end.
std::string_view scan_metadata(Scanner& scanner) {
  const size_t start = scanner.position();
  scanner.each('{', '}', [&] {
    scanner.name(true);
    scanner.string(true);
  });
  return scanner.since(start);
}

py::str decoded(std::string_view text) {
  PyObject* made = PyUnicode_DecodeUTF8(text.data(), Py_ssize_t(text.size()), nullptr);
  if (made == nullptr) PyErr_Clear();
  insist(made != nullptr);
  return py::reinterpret_steal<py::str>(made);
}

// What tensors of one dtype and shape share. Python decides which of those are sound.
class Forms {
 public:
  struct Form {
    py::object dtype, shape, strides;
    int64_t bytes;
  };

  explicit Forms(py::handle form_of) : form_of_(form_of) {}

  const Form& of(const Entry& entry) {
    const std::pair key(entry.dtype, entry.shape);
    if (const auto found = known_.find(key); found != known_.end()) return found->second;
    if (known_.size() == kMostKnown) known_.clear();
    py::list sizes;
    Scanner scanner(entry.shape);
    scanner.each('[', ']', [&] { sizes.append(scanner.number()); });
    const py::object answer = form_of_(decoded(entry.dtype), *sizes);
    insist(!answer.is_none());
    const auto form = answer.cast<py::tuple>();
    insist(py::object(form[3]) <= py::int_(INT64_MAX));
    return known_[key] = {form[0], form[1], form[2], form[3].cast<int64_t>()};
  }

 private:
  static constexpr size_t kMostKnown = 1024;

  py::handle form_of_;
  std::map<std::pair<std::string_view, std::string_view>, Form> known_;
};

bool fill_exactly(std::vector<std::pair<int64_t, int64_t>>& spans, int64_t size) {
  if (!std::is_sorted(spans.begin(), spans.end())) std::sort(spans.begin(), spans.end());
  int64_t position = 0;
  for (const auto& [begin, end] : spans) {
    if (begin != std::exchange(position, end)) return false;
  }
  return position == size;
}

py::object scan_header(const py::bytes& text, py::handle form_of, const py::type& view, py::handle file,
                       int64_t start, int64_t size, size_t most_tensors) try {
  Scanner scanner{std::string_view(text)};
  Forms forms(form_of);
  py::dict views;
  std::string_view metadata;
  std::vector<std::pair<int64_t, int64_t>> spans;
  scanner.each('{', '}', [&] {
    const std::string_view name = scanner.name();
    if (name == "__metadata__") {
      insist(metadata.empty());
      metadata = scan_metadata(scanner);
      return;
    }
    const Entry entry = scan_entry(scanner);
    const Forms::Form& form = forms.of(entry);
    insist(entry.end - entry.begin == form.bytes && spans.size() < most_tensors);
    spans.emplace_back(entry.begin, entry.end);
    views[decoded(name)] =
        acyclic(view, {file, py::int_(start + entry.begin), form.dtype, form.shape, form.strides});
  });
  const bool has_repeats = views.size() != spans.size();
  insist(scanner.is_at_end() && !has_repeats && fill_exactly(spans, size - start));
  return py::make_tuple(views, py::bytes(metadata.empty() ? "{}" : metadata));
} catch (const Unusual&) {
  return py::none();
}

}  // namespace

void bind_headers(py::module_& module) {
  module.def("scan_header", &scan_header, "text"_a, "form_of"_a, "view"_a, "file"_a, py::kw_only(), "start"_a,
             "size"_a, "most_tensors"_a);
}

}  // namespace fastconv::python
