#include "step.h"

#include "attend.h"

namespace tkv {
namespace {

constexpr int64_t FEW_QUERIES = 12;  // that are quicker one by one than across the lanes

// Takes one head of one row through its tokens, a chunk at a time.
class Job {
public:
    Job(Scratch& scratch, const tkv_step& step, const tkv_span& span, const tkv_head& record)
        : step(step),
          head(scratch, *span.layer, record, span.arena),
          position(span.position),
          end(span.position + span.tokens),
          token(span.first),
          scores(span.scores != nullptr ? span.scores + head.index * span.scores_step : nullptr),
          is_mirrored(span.tokens > CHUNK && (head.bank == 0 || head.block > 1)),
          mirror(is_mirrored ? Mirror(scratch, head, end) : Mirror()) {}

    void run() {
        while (position < end) {
            int64_t tokens = std::min(end - position, head.bank > 0 ? head.block - position % head.block : CHUNK);
            if (position < head.pins) tokens = std::min(tokens, head.pins - position);
            take_chunk(tokens);
        }
    }

private:
    // The job's tokens in one head of an input or the output.
    Vectors vectors_of(const tkv_tensor& tensor, int64_t index) const {
        uint8_t* first = tensor.data + index * tensor.head_bytes + token * tensor.token_bytes;
        return {first, tensor.token_bytes, tensor.format, head.width};
    }

    void take_chunk(int64_t tokens) {
        Scratch scratch;
        const int64_t asked = tokens * head.group, pitch = head.pitch;
        float *queries = scratch.take(asked * pitch), *out = scratch.take(asked * pitch);
        const Chunk chunk = stage(scratch, tokens, queries);
        const bool are_few = head.pitch == head.width && (tokens == 1 || asked <= FEW_QUERIES);
        are_few ? attend_few(head, chunk, out) : attend_many(head, chunk, mirror, out);
        for (int64_t query = 0; query < asked; ++query) {
            const Vectors target = vectors_of(step.out, head.index * head.group + query % head.group);
            target.write(query / head.group, out + query * pitch);
        }
        for (int64_t each = 0; each < tokens; ++each) {
            const int64_t slot = head.exact_slot(position + each);
            for (const Part part : {KEYS, VALUES}) {
                std::memcpy(head.exact[part].at(slot), chunk.fresh[part].at(each), head.exact_bytes);
            }
            slot < head.pins ? head.stamps[PINNED].expire(slot) : head.stamps[RING].expire(slot - head.pins);
        }
        position += tokens;
        token += tokens;
        if (head.bank == 0) return;

        const bool ends_block = position % head.block == 0;
        if (ends_block) age_bank();
        head.kind == TKV_FOLD ? fold(head, position, queries, tokens, scores) : cluster(head, position, queries);
        if (ends_block) close_block();
    }

    // Reads and rotates the chunk's inputs. Its keys and values are attended to as they will be stored, so that
    // results do not depend on where steps end.
    Chunk stage(Scratch& scratch, int64_t tokens, float* queries) const {
        const int64_t group = head.group, asked = tokens * group, pitch = head.pitch;
        std::array<float*, 2> rows{scratch.take(tokens * pitch), scratch.take(tokens * pitch)};
        vectors_of(step.keys, head.index).read(0, tokens, rows[KEYS]);
        vectors_of(step.values, head.index).read(0, tokens, rows[VALUES]);
        for (int64_t query = 0; query < asked; ++query) {
            vectors_of(step.queries, head.index * group + query % group)
                .read(query / group, 1, queries + query * pitch);
        }
        const auto scale = static_cast<float>(step.scale);
        for (int64_t at = 0; at < asked * pitch; ++at) queries[at] *= scale;
        as_halves(queries, asked);
        as_halves(rows[KEYS], tokens);

        const float* sinks = step.sink_logits != nullptr ? step.sink_logits + head.index * group : nullptr;
        Chunk chunk{position, tokens, queries, queries, {}, static_cast<float>(step.softcap), sinks, 0};
        if (head.reindex != 0) {
            rotate_within_block(scratch, chunk, queries);
        } else {
            rotate_to_positions(scratch, chunk, queries);
            head.rotation.to_position(rows[KEYS], tokens, pitch, static_cast<double>(position), 1);
        }
        for (const Part part : {KEYS, VALUES}) {
            chunk.fresh[part] = {scratch.take<uint8_t>(tokens * head.exact_bytes), head.exact_bytes, head.dtype,
                                 head.width};
            for (int64_t each = 0; each < tokens; ++each) chunk.fresh[part].write(each, rows[part] + each * pitch);
        }
        return chunk;
    }

    // Where keys are stored unrotated, queries are rotated as if their block ended at position 0.
    void rotate_within_block(Scratch& scratch, Chunk& chunk, float* queries) const {
        const int64_t asked = chunk.tokens * head.group, block = head.block;
        const auto rotate = [&](float* rows, int64_t lead) {
            auto* distances = scratch.take<int32_t>(asked);
            for (int64_t query = 0; query < asked; ++query) {
                distances[query] = static_cast<int32_t>(lead + block - 1 - (position + query / head.group) % block);
            }
            head.rotation.back(rows, asked, head.pitch, distances);
        };
        chunk.lead = is_mirrored ? ((end - 1) / block - position / block) * block % MOST_LEAD : 0;
        if (chunk.lead > 0) {
            float* led = copy_of(scratch, queries, asked);
            rotate(led, chunk.lead);
            chunk.queries = chunk.pin_queries = led;
        }
        rotate(queries, 0);
    }

    void rotate_to_positions(Scratch& scratch, Chunk& chunk, float* queries) const {
        const int64_t asked = chunk.tokens * head.group, pitch = head.pitch;
        if (head.pins > 0 && position + chunk.tokens > head.pins_held_from) {
            const int64_t moving = std::max<int64_t>(0, head.pins_held_from - position) * head.group;
            float* held = copy_of(scratch, queries, asked);
            head.rotation.to_position(held, moving, pitch, static_cast<double>(position), head.group);
            const auto held_at = static_cast<double>(head.pins_held_at);
            head.rotation.to_position(held + moving * pitch, asked - moving, pitch, held_at, asked);
            chunk.pin_queries = held;
        }
        head.rotation.to_position(queries, asked, pitch, static_cast<double>(position), head.group);
    }

    float* copy_of(Scratch& scratch, const float* rows, int64_t count) const {
        float* copy = scratch.take(count * head.pitch);
        std::copy_n(rows, count * head.pitch, copy);
        return copy;
    }

    void as_halves(float* rows, int64_t count) const {
        const int64_t pairs = step.neighbours;
        if (pairs == 0) return;
        Scratch scratch;
        const float* given = copy_of(scratch, rows, count);
        for (int64_t row = 0; row < count * head.pitch; row += head.pitch) {
            for (int64_t pair = 0; pair < pairs; ++pair) {
                rows[row + pair] = given[row + 2 * pair];
                rows[row + pairs + pair] = given[row + 2 * pair + 1];
            }
        }
    }

    void age_bank() const {
        const float* __restrict bias = head.stats[BIAS];
        float* __restrict age = head.stats[AGE];
        const auto block = static_cast<float>(head.block);
        for (int64_t slot = 0, used = head.bank_used(position - 1); slot < used; ++slot) {
            age[slot] += bias[slot] > FREE / 2 ? block : 0;
        }
    }

    // Slots go before they would pass the model's own sliding window.
    void close_block() const {
        if (head.ring_received != nullptr) std::fill_n(head.ring_received, head.recent(), 0.0F);
        if (position + head.block <= head.window) return;
        for (int64_t slot = 0, used = head.bank_used(position); slot < used; ++slot) {
            if (head.is_occupied(slot) && head.stats[AGE][slot] > static_cast<float>(head.window - head.block)) {
                head.free(slot);
                ++head.event_counts[DEATHS];
            }
        }
    }

    const tkv_step& step;
    Head head;
    int64_t position, end;
    int64_t token;  // among those of all rows
    const float* scores;
    bool is_mirrored;
    Mirror mirror;
};

}  // namespace

int64_t count_jobs(const tkv_step& step) {
    return step.rows > 0 ? step.rows * std::ssize(step.spans->layer->heads) : 0;
}

void run_job(const tkv_step& step, int64_t job) {
    Scratch scratch;
    const tkv_span& span = step.spans[job % step.rows];
    Job(scratch, step, span, span.layer->heads[job / step.rows]).run();
}

}  // namespace tkv

bool tkv_attend(const tkv_step* step, int64_t threads, tkv_pool pool) {
    return tkv::Team::run(
        tkv::count_jobs(*step), [&](int64_t job) { tkv::run_job(*step, job); }, threads, pool);
}
