#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <vector>

struct jpeg_decompress_struct;

namespace paceline {

// Stands in for libjpeg's Huffman decoder, which takes two thirds of the time of a crop. It looks
// up a code and the length of its value at once, refills without branches, and only steps over
// blocks outside the crop. It serves sound baseline files; all others are left to libjpeg.
class HuffmanScan {
 public:
  // What a code stands for.
  struct Symbol {
    std::uint8_t bits = 0;     // of the code and its value; 0: there is no such code
    std::uint8_t advance = 0;  // through the block's coefficients
    std::uint8_t code_bits = 0;
    std::uint8_t value_bits = 0;
  };

  struct Table {
    static constexpr int kShortBits = 11;

    std::array<Symbol, 1 << kShortBits> by_prefix;
    // Longer codes, by length: where they end, and what to add to one for its place in `symbols`.
    std::array<int, 17> end;
    std::array<int, 17> offset;
    std::array<Symbol, 256> symbols;
  };

  using Block = std::array<std::int16_t, 64>;

  // Call it after jpeg_start_decompress. Returns whether it suits the file. Coefficients are wanted
  // for the output columns from `left` up to `right`, at 1 / `shrink` of the size.
  bool start(const jpeg_decompress_struct& info, int shrink, int left, int right);

  // Decodes the next unit into its blocks, which are zero, or steps over it if `blocks` is null.
  void decode_unit(Block* const* blocks);

  // If so, the coefficients are void, and libjpeg must judge the file from its start.
  bool gave_up() const { return gave_up_; }

 private:
  static constexpr int kMostComponents = 4;

  bool split_intervals(std::span<const std::uint8_t> scan);

  std::array<Table, kMostComponents> dc_tables_;
  std::array<Table, kMostComponents> ac_tables_;
  struct BlockPlan {
    const Table* dc;
    const Table* ac;
    int component;
  };
  std::vector<BlockPlan> plan_;

  std::vector<std::uint8_t> bytes_;  // without stuffing and markers, and with room to overrun
  std::vector<std::size_t> ends_;    // in it, of each interval between restarts
  std::size_t interval_ = 0;
  std::size_t position_ = 0;  // in bits
  std::array<std::uint32_t, kMostComponents> last_dc_{};
  unsigned units_per_interval_ = 0;  // 0: there is one interval
  unsigned units_in_interval_ = 0;
  int columns_ = 0;  // these count units
  int column_ = 0;
  int first_wanted_ = 0;
  int last_wanted_ = 0;
  bool gave_up_ = false;
};

}  // namespace paceline
