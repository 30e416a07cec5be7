#include "core/name_table.h"

#include <algorithm>
#include <functional>

namespace octile {
namespace {

constexpr std::size_t kFewestSlots = 16;

std::uint32_t short_hash(std::string_view name) {
  return static_cast<std::uint32_t>(std::hash<std::string_view>{}(name));
}

}  // namespace

int NameTable::add(std::string_view name) {
  if (2 * ends_.size() >= slots_.size()) grow();
  const std::uint32_t hash = short_hash(name);
  Slot& slot = slots_[slot_of(name, hash)];
  if (slot.number < 0) {
    ends_.push_back(text_.append(name).size());
    slot = {hash, size() - 1};
  }
  return slot.number;
}

bool NameTable::insert(std::string_view name) {
  const int next = size();
  return add(name) == next;
}

int NameTable::find(std::string_view name) const {
  return slots_.empty() ? -1 : slots_[slot_of(name, short_hash(name))].number;
}

std::string_view NameTable::name(int number) const {
  const std::size_t start = number == 0 ? 0 : ends_[number - 1];
  return std::string_view(text_).substr(start, ends_[number] - start);
}

std::size_t NameTable::slot_of(std::string_view name, std::uint32_t hash) const {
  const std::size_t mask = slots_.size() - 1;
  for (std::size_t position = hash & mask;; position = (position + 1) & mask) {
    const Slot& slot = slots_[position];
    if (slot.number < 0 || (slot.hash == hash && this->name(slot.number) == name)) return position;
  }
}

void NameTable::grow() {
  const std::size_t count = std::max(4 * slots_.size(), kFewestSlots);
  for (const Slot& slot : std::exchange(slots_, std::vector<Slot>(count))) {
    if (slot.number < 0) continue;
    std::size_t position = slot.hash & (count - 1);
    while (slots_[position].number >= 0) position = (position + 1) & (count - 1);
    slots_[position] = slot;
  }
}

}  // namespace octile
