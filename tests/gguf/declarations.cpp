// Compiles only if what we declare of ggml is what its headers declare. The test defines the numbers of Python's side.
#include <type_traits>

#include "ggml-backend.h"
#include "ggml-impl.h"
#include "node.h"

#define SAME_FIELD(Ours, ours, Theirs, theirs)                             \
    static_assert(offsetof(tkv::Ours, ours) == offsetof(Theirs, theirs) && \
                  sizeof(tkv::Ours::ours) == sizeof(Theirs::theirs))
#define SAME_IN_NODE(field) SAME_FIELD(Node, field, ggml_tensor, field)

SAME_IN_NODE(type);
SAME_IN_NODE(buffer);
SAME_IN_NODE(ne);
SAME_IN_NODE(nb);
SAME_IN_NODE(op);
SAME_IN_NODE(op_params);
SAME_IN_NODE(flags);
SAME_IN_NODE(src);
SAME_IN_NODE(view_src);
SAME_IN_NODE(view_offs);
SAME_IN_NODE(data);
SAME_IN_NODE(name);
SAME_IN_NODE(extra);
SAME_FIELD(CustomOp, function, ggml_custom_op_params, fun);
SAME_FIELD(CustomOp, threads, ggml_custom_op_params, n_tasks);
SAME_FIELD(CustomOp, argument, ggml_custom_op_params, userdata);

static_assert(std::is_same_v<ggml_custom_op_t, void (*)(ggml_tensor*, int, int, void*)> && GGML_N_TASKS_MAX == -1);
static_assert(std::is_same_v<ggml_backend_sched_eval_callback, bool (*)(ggml_tensor*, bool, void*)>);
static_assert(std::is_same_v<decltype(ggml_backend_buffer_is_host), bool(ggml_backend_buffer_t)>);
static_assert(std::is_same_v<decltype(ggml_backend_tensor_get), void(const ggml_tensor*, void*, size_t, size_t)>);
static_assert(std::is_same_v<decltype(ggml_backend_tensor_set), void(ggml_tensor*, const void*, size_t, size_t)>);

static_assert(GGML_TYPE_F32 == F32 && GGML_TYPE_F16 == F16 && GGML_TYPE_I32 == I32);
static_assert(GGML_TYPE_Q8_0 == 8);  // csrc/weights.cpp
static_assert(GGML_BACKEND_DEVICE_TYPE_GPU == GPU && GGML_BACKEND_DEVICE_TYPE_IGPU == INTEGRATED_GPU &&
              GGML_BACKEND_DEVICE_TYPE_ACCEL == ACCELERATOR);
