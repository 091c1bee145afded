#include "worker/data/image/huffman_scan.h"

#include <algorithm>
#include <bit>
#include <cstring>

#include "worker/data/image/jpeg_failure.h"

namespace paceline {
namespace {

static_assert(std::endian::native == std::endian::little);

using Symbol = HuffmanScan::Symbol;
using Table = HuffmanScan::Table;

constexpr unsigned kLastCoefficient = 63;
// As advances, both end a block. Any place between kLastCoefficient and kEndOfBlock is a fault.
constexpr std::uint8_t kEndOfBlock = 192;
constexpr std::uint8_t kNoSuchCode = 64;
// More than the longest unit, as the end of the data is checked only after each.
constexpr std::size_t kOverrunBytes = 4096;

// The place in a block of each coefficient, which are stored along its diagonals, to and fro.
constexpr std::array<std::uint8_t, 64> kZigzag = [] {
  std::array<std::uint8_t, 64> places{};
  std::size_t next = 0;
  for (int diagonal = 0; diagonal < 15; ++diagonal) {
    for (int step = 0; step <= diagonal; ++step) {
      const int row = diagonal % 2 == 1 ? step : diagonal - step;
      if (row < 8 && diagonal - row < 8) places[next++] = 8 * row + diagonal - row;
    }
  }
  return places;
}();

Symbol make_symbol(int length, int meaning, bool is_dc) {
  const int zeros = meaning >> 4;
  const int size = meaning & 15;
  // Larger values are beyond 8-bit JPEG, and two symbols would not fit in one refill.
  if (size > (is_dc ? 11 : 10)) return {.advance = kNoSuchCode};
  const int advance = is_dc ? 0 : size == 0 && zeros != 15 ? kEndOfBlock : zeros + 1;
  return {static_cast<std::uint8_t>(length + size), static_cast<std::uint8_t>(advance),
          static_cast<std::uint8_t>(length), static_cast<std::uint8_t>(size)};
}

// libjpeg has checked that the codes fit their lengths.
void build(Table& table, const JHUFF_TBL& stored, bool is_dc) {
  table.by_prefix.fill({});
  int code = 0;
  int index = 0;
  for (int length = 1; length <= 16; ++length, code *= 2) {
    table.offset[length] = index - code;
    for (int i = 0; i < stored.bits[length]; ++i, ++index, ++code) {
      table.symbols[index] = make_symbol(length, stored.huffval[index], is_dc);
      if (const int spare = Table::kShortBits - length; spare >= 0) {
        std::fill_n(&table.by_prefix[code << spare], 1 << spare, table.symbols[index]);
      }
    }
    table.end[length] = code;
  }
}

[[gnu::noinline]] Symbol find_long(const Table& table, std::uint64_t bits) {
  for (int length = 1; length <= 16; ++length) {
    const auto code = static_cast<int>(bits >> (64 - length));
    if (code < table.end[length]) return table.symbols[code + table.offset[length]];
  }
  return {.advance = kNoSuchCode};
}

// The next bits, from the top of a word down.
class Bits {
 public:
  Bits(const std::uint8_t* start, std::size_t position) : next_(start + position / 8) {
    refill();
    drop(position % 8);
  }

  std::size_t position(const std::uint8_t* start) const { return 8 * (next_ - start) - count_; }

  // At least 56 bits are there afterwards.
  void refill() {
    std::uint64_t more = 0;
    std::memcpy(&more, next_, sizeof(more));
    word_ |= __builtin_bswap64(more) >> count_;
    next_ += (63 - count_) / 8;
    count_ |= 56;
  }

  Symbol peek(const Table& table) const {
    const Symbol symbol = table.by_prefix[word_ >> (64 - Table::kShortBits)];
    if (symbol.bits == 0) [[unlikely]] {
      return find_long(table, word_);
    }
    return symbol;
  }

  // A value whose first bit is 0 is negative.
  std::int32_t value(Symbol symbol) const {
    const std::uint64_t rest = word_ << symbol.code_bits;
    const auto magnitude = static_cast<std::int32_t>(rest >> 1 >> (63 - symbol.value_bits));
    const auto negative = static_cast<std::int32_t>(static_cast<std::int64_t>(~rest) >> 63);
    return magnitude + (negative & (1 - (1 << symbol.value_bits)));
  }

  void drop(unsigned count) {
    word_ <<= count;
    count_ -= count;
  }

 private:
  const std::uint8_t* next_;
  std::uint64_t word_ = 0;
  unsigned count_ = 0;
};

// Reads a block's AC coefficients, and returns whether they were sound.
template <bool kKeep>
[[gnu::always_inline]] inline bool read_ac(Bits& bits, const Table& table, std::int16_t* block) {
  unsigned position = 0;
  const auto more_follow = [&] {
    const Symbol symbol = bits.peek(table);
    position += symbol.advance;
    if (kKeep && position <= kLastCoefficient) {
      block[kZigzag[position]] = static_cast<std::int16_t>(bits.value(symbol));
    }
    bits.drop(symbol.bits);
    return position < kLastCoefficient;
  };
  do {
    bits.refill();
    // NOLINTNEXTLINE(misc-redundant-expression): a refill lasts for two symbols
  } while (more_follow() && more_follow());
  return position == kLastCoefficient || position >= kEndOfBlock;
}

}  // namespace

bool HuffmanScan::start(const jpeg_decompress_struct& info, int shrink, int left, int right) {
  if (info.progressive_mode || info.arith_code || info.data_precision != 8 || info.Ss != 0 ||
      info.Se != kLastCoefficient || info.comps_in_scan != info.num_components ||
      !split_intervals({info.src->next_input_byte, info.src->bytes_in_buffer})) {
    return false;
  }
  plan_.clear();
  for (int block = 0; block < info.blocks_in_MCU; ++block) {
    const int component = info.MCU_membership[block];
    const int dc = info.cur_comp_info[component]->dc_tbl_no;
    const int ac = info.cur_comp_info[component]->ac_tbl_no;
    if (std::ranges::find(plan_, &dc_tables_[dc], &BlockPlan::dc) == plan_.end()) {
      build(dc_tables_[dc], *info.dc_huff_tbl_ptrs[dc], true);
    }
    if (std::ranges::find(plan_, &ac_tables_[ac], &BlockPlan::ac) == plan_.end()) {
      build(ac_tables_[ac], *info.ac_huff_tbl_ptrs[ac], false);
    }
    plan_.push_back({&dc_tables_[dc], &ac_tables_[ac], component});
  }
  // A lone component's blocks may be scaled in other ways, so all of them are decoded.
  const bool interleaved = info.num_components > 1;
  const int unit_width = info.max_h_samp_factor * DCTSIZE / shrink;
  columns_ = static_cast<int>(info.MCUs_per_row);
  first_wanted_ = interleaved ? left / unit_width : 0;
  last_wanted_ = interleaved ? (right - 1) / unit_width : columns_;
  units_per_interval_ = info.restart_interval;
  interval_ = position_ = 0;
  units_in_interval_ = 0;
  column_ = 0;
  last_dc_ = {};
  gave_up_ = false;
  return true;
}

// Returns whether the only markers are restarts in their order, and then the end of the image.
bool HuffmanScan::split_intervals(std::span<const std::uint8_t> scan) {
  if (bytes_.size() < scan.size() + kOverrunBytes) bytes_.resize(scan.size() + kOverrunBytes);
  ends_.clear();
  std::size_t size = 0;
  while (scan.size() >= 2) {
    const void* found = std::memchr(scan.data(), 0xFF, scan.size() - 1);
    if (found == nullptr) break;
    const std::size_t plain = static_cast<const std::uint8_t*>(found) - scan.data();
    std::memcpy(&bytes_[size], scan.data(), plain + 1);
    const std::size_t marker = scan[plain + 1];
    size += plain + (marker == 0 ? 1 : 0);
    scan = scan.subspan(plain + 2);
    if (marker == 0) continue;
    const bool restarts = marker == JPEG_RST0 + ends_.size() % 8;
    ends_.push_back(size);
    if (!restarts) return marker == JPEG_EOI;
  }
  return false;
}

void HuffmanScan::decode_unit(Block* const* blocks) {
  if (units_per_interval_ > 0 && units_in_interval_++ == units_per_interval_) {
    gave_up_ = gave_up_ || interval_ + 1 == ends_.size();
    if (gave_up_) return;
    position_ = 8 * ends_[interval_++];
    units_in_interval_ = 1;
    last_dc_ = {};
  }
  if (gave_up_) return;
  const bool wanted = blocks != nullptr && column_ >= first_wanted_ && column_ <= last_wanted_;
  if (++column_ == columns_) column_ = 0;

  Bits bits(bytes_.data(), position_);
  bool sound = true;
  for (const BlockPlan& plan : plan_) {
    bits.refill();
    const Symbol symbol = bits.peek(*plan.dc);
    const std::uint32_t dc = last_dc_[plan.component] += bits.value(symbol);
    bits.drop(symbol.bits);
    sound &= symbol.bits != 0;
    if (wanted) {
      Block& block = **blocks++;
      block[0] = static_cast<std::int16_t>(dc);
      sound &= read_ac<true>(bits, *plan.ac, block.data());
    } else {
      sound &= read_ac<false>(bits, *plan.ac, nullptr);
    }
  }
  position_ = bits.position(bytes_.data());
  gave_up_ = !sound || position_ > 8 * ends_[interval_];
}

}  // namespace paceline
