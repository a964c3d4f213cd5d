#include "../check.h"

struct node {
    long payload[3];
    struct node *next;
};

static void run(void) {
    struct node *head = NULL;
    for (int i = 0; i < 5; i++) {
        struct node *node = calloc(1, sizeof *node);
        node->next = head;
        head = HIDE(node);
    }
    while (head) {
        struct node *next = head->next;
        free(HIDE(head)); // related
        if (!fixed)
            next = head->next; // fault
        head = next;
    }
}
