#include "host/rma/helping.h"

/* How long after its last work an agent counts as busy. */
#define BUSY_SECONDS 1e-3

/* For each poll of what the thread itself waits for, which that delays by some microseconds. */
#define POLLS 8

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static rlx_agent *agents;
static _Atomic double any_busy_until;

static void forget_in_child(void)
{
    lock = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
    agents = NULL;
}

__attribute__((constructor)) static void prepare_for_forks(void)
{
    pthread_atfork(NULL, NULL, forget_in_child);
}

static bool is_busy(const rlx_agent *agent, double now)
{
    return now <= atomic_load_explicit(&agent->busy_until, memory_order_relaxed);
}

static bool help(double now)
{
    if (now > atomic_load_explicit(&any_busy_until, memory_order_relaxed) ||
        pthread_mutex_trylock(&lock) != 0)
        return false;
    for (rlx_agent *agent = agents; agent; agent = agent->next_helped)
        for (int i = 0; i < POLLS && is_busy(agent, now); i++)
            if (rlx_agent_try_serve(agent, false))
                break;
    pthread_mutex_unlock(&lock);
    return true;
}

void rlx_helping_add(rlx_agent *agent)
{
    pthread_mutex_lock(&lock);
    agent->next_helped = agents;
    agents = agent;
    pthread_mutex_unlock(&lock);
    rlx_waiter_set_side_work(help);
}

void rlx_helping_remove(rlx_agent *agent)
{
    pthread_mutex_lock(&lock);
    rlx_agent **place = &agents;
    while (*place && *place != agent)
        place = &(*place)->next_helped;
    if (*place)
        *place = agent->next_helped;
    pthread_mutex_unlock(&lock);
}

/* A thread that sleeps in a call on this communicator is woken to help. One in a call on another
 * notices when its nap ends. */
void rlx_helping_note_work(rlx_agent *agent)
{
    const double until = agent->last_poll + BUSY_SECONDS;
    if (agent->last_poll < agent->threads_turn_until)
        return;
    atomic_store_explicit(&agent->busy_until, until, memory_order_relaxed);
    atomic_store_explicit(&any_busy_until, until, memory_order_relaxed);
    rlx_doorbell_ring(&rlx_node_own_entry(&agent->core->node)->doorbell);
}
