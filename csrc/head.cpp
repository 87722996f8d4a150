#include "head.h"

#include <new>

namespace tkv {
namespace {

template <class Value>
Value* field(uint8_t* arena, int64_t offset) {
    return offset < 0 ? nullptr : reinterpret_cast<Value*>(arena + offset);
}

}  // namespace

Head::Head(Scratch& scratch, const tkv_layer& of, const tkv_head& record, uint8_t* arena)
    : tkv_head(record),
      rotation(*of.rotation),
      scorer(of.scorers[index]),
      pitch(pitch_of(width)),
      exact{{{arena + keys, exact_bytes, dtype, width}, {arena + values, exact_bytes, dtype, width}}},
      banked{{{field<uint8_t>(arena, bank_keys), key_bytes, key_codec, width},
              {field<uint8_t>(arena, bank_values), value_bytes, value_codec, width}}},
      stored_ranges{field<uint8_t>(arena, ranges), exact_bytes, dtype, width},
      stats{field<float>(arena, bias), field<float>(arena, age), field<float>(arena, attention),
            field<float>(arena, count), field<float>(arena, score)},
      ring_received(field<float>(arena, ring_attention)),
      probe_rows(field<float>(arena, probes)),
      register_numbers(field<float>(arena, registers)),
      event_counts(field<int64_t>(arena, events)) {
    if (stored_ranges.data == nullptr) return;
    float* rows = scratch.take(4 * pitch);
    stored_ranges.read(0, 4, rows);
    for (const Part part : {KEYS, VALUES}) {
        banked[part].centre = rows + 2 * pitch * part;
        banked[part].spread = banked[part].centre + pitch;
    }
}

}  // namespace tkv

tkv_layer* tkv_layer_new(const tkv_head* heads, int64_t count, const double* frequencies) {
    try {
        auto layer = std::make_unique<tkv_layer>();
        layer->heads.assign(heads, heads + count);
        layer->scorers.resize(count);
        int64_t oldest = 0;
        for (const tkv_head& head : layer->heads) oldest = std::max(oldest, head.max_age * head.reindex);
        layer->rotation = tkv::Rotation::shared({frequencies, frequencies + heads->pairs}, heads->interleaved != 0,
                                                oldest + tkv::MOST_LEAD);
        return layer.release();
    } catch (const std::bad_alloc&) {
        return nullptr;
    }
}

void tkv_layer_free(tkv_layer* layer) { delete layer; }

bool tkv_layer_score(tkv_layer* layer, int64_t index, float novelty_weight, int64_t hidden, const float* weights,
                     const float* biases, const float* gains) {
    tkv::Scorer& scorer = layer->scorers[index].emplace();
    scorer.novelty_weight = novelty_weight;
    if (weights == nullptr) return true;
    const int64_t width = layer->heads[0].width, pitch = tkv::pitch_of(width), units = 1 + hidden;
    const int64_t lanes = tkv::round_up(units, tkv::LANES);
    try {
        scorer.weights.resize(2 * pitch * lanes);
        scorer.biases.assign(biases, biases + units);
        scorer.gains.assign(gains, gains + hidden);
    } catch (const std::bad_alloc&) {
        return false;
    }
    for (int64_t at = 0; at < 2 * width; ++at) {
        std::copy_n(weights + at * units, units, &scorer.weights[(at / width * pitch + at % width) * lanes]);
    }
    scorer.units = units;
    return true;
}
