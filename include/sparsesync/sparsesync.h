#pragma once

#include "sparsesync/delta.h"
#include "sparsesync/error.h"
#include "sparsesync/follower.h"
#include "sparsesync/group.h"
#include "sparsesync/mirror.h"
#include "sparsesync/publisher.h"
#include "sparsesync/quantization.h"
#include "sparsesync/store.h"
#include "sparsesync/stream.h"
#include "sparsesync/subscriber.h"
#include "sparsesync/tracker.h"
#include "sparsesync/weights.h"
