// Rotary position embedding: rotating rows to a position, or back by a distance.
#pragma once

#include <memory>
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
    int64_t fine_row(int32_t distance) const { return 2 * pairs * (static_cast<uint32_t>(distance) % FINE); }
    int64_t coarse_row(int32_t distance) const { return 2 * pairs * (FINE + static_cast<uint32_t>(distance) / FINE); }

    std::vector<double> frequencies;
    int64_t pairs;
    bool interleaved;
    std::vector<float> table;
    std::vector<int16_t> short_table;  // the same, as fractions of 32,768
};

// Takes a bank's 8-bit keys to rotated 16-bit rows without leaving integers, at twice the lanes of floats.
class CodedKeys {
public:
    CodedKeys(Scratch& scratch, const Vectors& keys, const Rotation& rotation);

    // Sets `count` of `rows`, from `row` on, to the keys from `first` on, each rotated back by its distance.
    void read(int64_t first, int64_t count, const int32_t* distances, const Rows<int16_t>& rows, int64_t row) const;

private:
    Vectors keys;
    const Rotation& rotation;
    int16_t *centre, *spread;  // scaled to FULL_LENGTH, and to a largest number of 1
    float centre_length, spread_length, widest_spread;
};

}  // namespace tkv
