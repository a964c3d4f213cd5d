#include "../check.h"

struct node {
    struct node *volatile next;
};

static struct node *volatile root;

static void run(void) {
    struct node *nodes[2];
    for (volatile int i = 0; i < 2; i++)
        nodes[i] = malloc(sizeof *root); // fault
    nodes[0]->next = nodes[1];
    nodes[1]->next = nodes[0];
    root = fixed ? nodes[0] : NULL;
}
