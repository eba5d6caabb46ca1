/* An external delegate that takes each float NEG node and computes -gain * x. Its one option is "gain". */
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

enum { kNeg = 59, kDelegate = 51 };

typedef struct { int size, data[]; } Ints;
typedef struct { int type; float* data; Ints* dims; int unused[3]; size_t bytes; void* rest[8]; } Tensor;
typedef struct { Ints *inputs, *outputs, *intermediates, *temporaries; float* gain; } Node;
typedef struct Context Context;
typedef struct Delegate Delegate;
typedef struct {
  void* (*init)(Context*, const char*, size_t);
  void* free;
  int (*prepare)(Context*, Node*);
  int (*invoke)(Context*, Node*);
  void* profiling_string;
  int builtin_code;
  const char* name;
  void* rest[8];
} Registration;
struct Delegate { void* data; int (*prepare)(Context*, Delegate*); void* callbacks[3]; int64_t flags; void* rest[8]; float gain; };
struct Context {
  size_t tensor_count;
  int (*get_plan)(Context*, Ints**);
  Tensor* tensors;
  void* impl;
  int (*resize)(Context*, Tensor*, Ints*);
  void *report_error, *add_tensors;
  int (*get_node)(Context*, int, Node**, Registration**);
  int (*replace)(Context*, Registration, const Ints*, Delegate*);
};

static Ints* copy(const Ints* ints) {
  size_t bytes = sizeof(int) * (ints->size + 1);
  return memcpy(malloc(bytes), ints, bytes);
}

static void* init(Context* context, const char* params, size_t size) { return &(*(Delegate**)params)->gain; }

static int prepare(Context* context, Node* node) {
  Tensor* tensors = context->tensors;
  return context->resize(context, &tensors[node->outputs->data[0]], copy(tensors[node->inputs->data[0]].dims));
}

static int invoke(Context* context, Node* node) {
  Tensor *x = &context->tensors[node->inputs->data[0]], *y = &context->tensors[node->outputs->data[0]];
  for (size_t i = 0; i < x->bytes / sizeof(float); ++i) y->data[i] = -*node->gain * x->data[i];
  return 0;
}

static int take_nodes(Context* context, Delegate* delegate) {
  Ints* plan;
  context->get_plan(context, &plan);
  Ints* taken = copy(plan);
  taken->size = 0;
  for (int i = 0; i < plan->size; ++i) {
    Node* node;
    Registration* registration;
    context->get_node(context, plan->data[i], &node, &registration);
    if (registration->builtin_code == kNeg) taken->data[taken->size++] = plan->data[i];
  }
  Registration kernel = {.init = init, .prepare = prepare, .invoke = invoke, .builtin_code = kDelegate, .name = "Neg"};
  int status = context->replace(context, kernel, taken, delegate);
  free(taken);
  return status;
}

Delegate* tflite_plugin_create_delegate(char** keys, char** values, int count, void (*report)(const char*)) {
  if (count > 1 || (count == 1 && strcmp(keys[0], "gain") != 0)) {
    report("the only option is gain");
    return NULL;
  }
  Delegate* delegate = calloc(1, sizeof(Delegate));
  delegate->prepare = take_nodes;
  delegate->flags = 1; /* It allows dynamic tensors. */
  delegate->gain = count ? atof(values[0]) : 1;
  return delegate;
}

void tflite_plugin_destroy_delegate(Delegate* delegate) { free(delegate); }
