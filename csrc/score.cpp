// A token's score as it leaves the ring: its novelty, and what its head's scorer predicts.
#include <numbers>

#include "head.h"

namespace tkv {
namespace {

// docs/how-it-works.md explains these, and the Python reference has them too.
constexpr int64_t NOVELTY_MEMORY = 512, NOVELTY_REACH = 2;
constexpr float NOVELTY_VALUE_WEIGHT = 0.5F, DEVIATIONS = 4, LEAST_SPREAD = 1e-3F;
constexpr float LOWEST_SCORE = -16, HIGHEST_SCORE = 1;

// It keeps a NaN.
float within(float value, float least, float most) { return lesser(most, greater(least, value)); }

float mean_of(const float* numbers, int64_t count) {
    float sum = 0;
    for (int64_t at = 0; at < count; ++at) sum += numbers[at];
    return sum / static_cast<float>(count);
}

// `rows` are each token's key and then its value. `demoted` counts all that have left the ring, these included.
void find_novelty(const Head& head, const float* rows, int64_t count, int64_t demoted, float* scores) {
    Scratch scratch;
    const int64_t width = head.width, pitch = head.pitch;
    const float rate = static_cast<float>(count) / static_cast<float>(std::min(demoted, NOVELTY_MEMORY));
    float *mean_key = scratch.filled(pitch), *gap = scratch.take(pitch);
    for (int64_t token = 0; token < count; ++token) {
        for (int64_t at = 0; at < width; ++at) mean_key[at] += rows[2 * token * pitch + at];
    }
    // The registers hold the mean key, and then the means and the variances of the two signs of novelty.
    float *known = head.register_numbers, *means = known + width, *variances = means + 2;
    for (int64_t at = 0; at < width; ++at) {
        mean_key[at] = known[at] += rate * (mean_key[at] / static_cast<float>(count) - known[at]);
    }

    const auto length = [&](const float* row) { return std::sqrt(dot(row, row, pitch)); };
    const float of_mean = 1 / greater(1e-12F, length(mean_key));
    float angles[CHUNK], signs[2][CHUNK], squares[CHUNK];
    for (int64_t token = 0; token < count; ++token) {
        const float* key = rows + 2 * token * pitch;
        const float of_key = 1 / greater(1e-12F, length(key));
        for (int64_t at = 0; at < pitch; ++at) gap[at] = key[at] * of_key - mean_key[at] * of_mean;
        angles[token] = dot(gap, gap, pitch) / 2;
        signs[VALUES][token] = length(key + pitch);
    }
    for (int64_t token = 0; token < count; ++token) {
        const int64_t first = std::max<int64_t>(0, token - NOVELTY_REACH);
        signs[KEYS][token] = mean_of(angles + first, std::min(count, token + NOVELTY_REACH + 1) - first);
    }
    std::fill_n(scores, count, 0.0F);
    for (const Part part : {KEYS, VALUES}) {
        const float* sign = signs[part];
        const float mean = means[part] += rate * (mean_of(sign, count) - means[part]);
        for (int64_t token = 0; token < count; ++token) squares[token] = (sign[token] - mean) * (sign[token] - mean);
        variances[part] += rate * (mean_of(squares, count) - variances[part]);
        const float spread = std::sqrt(variances[part]) + LEAST_SPREAD * mean + 1e-12F;
        const float weight = part == KEYS ? 1 : NOVELTY_VALUE_WEIGHT;
        for (int64_t token = 0; token < count; ++token) {
            scores[token] += weight * within((sign[token] - mean) / spread, -DEVIATIONS, DEVIATIONS);
        }
    }
}

void add_predictions(const Scorer& scorer, const float* rows, int64_t count, int64_t depth, float* scores) {
    Scratch scratch;
    const int64_t lanes = round_up(scorer.units, LANES);
    float* sums = scratch.take(count * lanes);
    Product<float>{rows, depth, 1, scorer.weights.data(), count, depth, lanes}.each(
        [=](int64_t token, int64_t lane, Floats sum) { store(sums + token * lanes + lane, sum); });
    for (int64_t token = 0; token < count; ++token) {
        float predicted = sums[token * lanes] + scorer.biases[0];
        for (int64_t unit = 1; unit < scorer.units; ++unit) {
            const float input = sums[token * lanes + unit] + scorer.biases[unit];
            predicted += scorer.gains[unit - 1] * input * (1 + std::erf(input / std::numbers::sqrt2_v<float>)) / 2;
        }
        scores[token] += within(predicted, LOWEST_SCORE, HIGHEST_SCORE);
    }
}

}  // namespace

void score(const Head& head, int64_t oldest, int64_t count, float* scores) {
    if (!head.scorer) {
        std::fill_n(scores, count, 0.0F);
        return;
    }
    Scratch scratch;
    float* rows = scratch.take(2 * count * head.pitch);
    for (int64_t token = 0; token < count; ++token) {
        for (const Part part : {KEYS, VALUES}) {
            head.exact[part].read(head.exact_slot(oldest + token), 1, rows + (2 * token + part) * head.pitch);
        }
    }
    find_novelty(head, rows, count, oldest + count - head.pins, scores);
    for (int64_t token = 0; token < count; ++token) scores[token] *= head.scorer->novelty_weight;
    if (head.scorer->units > 0) add_predictions(*head.scorer, rows, count, 2 * head.pitch, scores);
    std::replace_if(
        scores, scores + count, [](float each) { return std::isnan(each); }, 0.0F);
}

}  // namespace tkv
