/* Runs a command as if on Linux 4.9: whatever came later fails with the given error.
 * Usage: linux_4_9 ENOSYS|EINVAL COMMAND... */
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <stddef.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>

#define LOAD(field) BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, field))
#define FAIL(code) BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | (code))
#define FAIL_IF(test, value, code) BPF_JUMP(BPF_JMP | (test) | BPF_K, value, 0, 1), FAIL(code)
#define FAIL_IF_ARGUMENT_ABOVE(call, index, last, code)                                            \
    LOAD(nr), BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, call, 0, 3), LOAD(args[index]),                  \
        FAIL_IF(BPF_JGT, last, code)

int main(int argc, char **argv) {
    if (argc < 3 || (strcmp(argv[1], "ENOSYS") && strcmp(argv[1], "EINVAL"))) {
        fprintf(stderr, "usage: %s ENOSYS|EINVAL COMMAND...\n", argv[0]);
        return 2;
    }
    int code = strcmp(argv[1], "ENOSYS") ? EINVAL : ENOSYS;
    struct sock_filter rules[] = {
        LOAD(nr),
        /* The C library makes these two itself, and falls back after no other answer. */
        FAIL_IF(BPF_JEQ, SYS_clone3, ENOSYS),
        FAIL_IF(BPF_JEQ, SYS_statx, ENOSYS),
        /* Calls, advice and flags are numbered by age. These are the last that 4.9 had. */
        FAIL_IF(BPF_JGT, SYS_pkey_free, code),
        FAIL_IF_ARGUMENT_ABOVE(SYS_madvise, 2, MADV_DODUMP, code),
        FAIL_IF_ARGUMENT_ABOVE(SYS_memfd_create, 1, MFD_CLOEXEC | MFD_ALLOW_SEALING, code),
        FAIL_IF_ARGUMENT_ABOVE(SYS_fcntl, 1, F_GET_SEALS, code),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
    };
    struct sock_fprog filter = {sizeof rules / sizeof *rules, rules};
    if (prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) ||
        prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &filter)) {
        perror("cannot filter system calls");
        return 2;
    }
    if (syscall(SYS_pidfd_open, getpid(), 0) != -1 || errno != code ||
        madvise(NULL, 0, MADV_POPULATE_WRITE) != -1 || errno != code) {
        fprintf(stderr, "the filter lets newer calls through\n");
        return 2;
    }
    execvp(argv[2], argv + 2);
    perror(argv[2]);
    return 127;
}
