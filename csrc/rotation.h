// Rotary position embedding: rotating rows to a position, or back by a distance.
#pragma once

#include <array>
#include <memory>
#include <numeric>
#include <vector>

#include "codec.h"
#include "product.h"

namespace tkv {

class Rotation {
public:
    // Layers that rotate alike share one. It rotates back by up to `farthest`.
    static std::shared_ptr<const Rotation> shared(std::vector<double> frequencies, bool interleaved, int64_t farthest);

    Rotation(std::vector<double> frequencies, bool interleaved, int64_t farthest);

    // Rotates the first `alike` rows to `position`, the next as many to the position after it, and so on.
    void to_position(float* rows, int64_t count, int64_t pitch, double position, int64_t alike) const;

    // Rotates each row back by its distance. A `direction` of -1 undoes that.
    void back(float* rows, int64_t count, int64_t pitch, const int32_t* distances, float direction = 1) const;

    // Whether CodedKeys can read these keys.
    bool suits_integers(const Vectors& keys) const {
        return keys.format == TKV_INT8 && !interleaved && pairs % SHORT_LANES == 0 && keys.width % SHORT_LANES == 0;
    }

private:
    friend class CodedKeys;

    // A distance is rotated in two steps, so that the table stays small at any trained length. Its rows are the
    // cosines and then the sines for 0, 1, 2 and so on, and after FINE of those for 0, FINE, 2 * FINE and so on.
    static constexpr uint32_t FINE = 64;
    template <class Number>
    static std::pair<const Number*, const Number*> steps_of(const Number* table, int64_t pairs, uint32_t distance) {
        return {table + 2 * pairs * (distance % FINE), table + 2 * pairs * (FINE + distance / FINE)};
    }

    // Calls `function(pitch, pairs)`, with constants if they are common ones.
    template <class Function>
    TKV_INLINE void with_sizes(int64_t pitch, Function function) const {
        if (pitch == 64 && pairs == 32) return function(Constant<64>{}, Constant<32>{});
        if (pitch == 128 && pairs == 64) return function(Constant<128>{}, Constant<64>{});
        function(pitch, pairs);
    }

    std::vector<double> frequencies;
    int64_t pairs;
    bool interleaved;
    std::vector<float> table;
    std::vector<int16_t> short_table;  // the same, as fractions of 32,768
};

// Every slot of a tile.
constexpr auto IN_ORDER = [] {
    std::array<int32_t, TILE> slots{};
    std::iota(slots.begin(), slots.end(), 0);
    return slots;
}();

// Takes a bank's 8-bit keys to rotated 16-bit rows without leaving integers, at twice the lanes of floats.
class CodedKeys {
public:
    CodedKeys(Scratch& scratch, const Vectors& keys, const Rotation& rotation);

    // Sets `rows` to some keys of the tile that begins at `first`, each rotated back by its slot's distance.
    void read(int64_t first, const int32_t* slots, int64_t count, const int32_t* distances,
              const Rows<int16_t>& rows) const;

private:
    Vectors keys;
    const Rotation& rotation;
    int16_t *centre, *spread;  // scaled to FULL_LENGTH, and to a largest number of 1
    float centre_length, spread_length, widest_spread;
};

}  // namespace tkv
