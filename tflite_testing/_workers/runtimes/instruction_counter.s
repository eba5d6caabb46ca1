# A QEMU plug-in that counts the instructions which each thread of the guest executes.
#
# The guest reads its count with system call 4095, which Linux does not have. The plug-in then writes the count, as 8
# bytes, to the file descriptor in the call's first argument.
#
# It is x86-64 assembly because an assembler adds 5 MB to the arm64 runtime, and a C compiler would add over 100 MB.
# Each function has its C equivalent above it, with "qemu_plugin_" left out of the names.

        .intel_syntax noprefix
        .globl  qemu_plugin_version, qemu_plugin_install

        .set    READ_COUNT, 4095
        .set    INLINE_ADD_U64, 0

        .data
qemu_plugin_version:
        .long   4
        .balign 8
counts: .quad   0                       # A scoreboard, with one uint64_t for each thread.

        .text

# int install(id) {
#   counts = scoreboard_new(8);
#   register_vcpu_tb_trans_cb(id, on_translation);
#   register_vcpu_syscall_cb(id, on_system_call);
#   return 0;
# }
qemu_plugin_install:
        push    rbx
        mov     rbx, rdi
        mov     edi, 8
        call    qemu_plugin_scoreboard_new@PLT
        mov     [rip + counts], rax
        mov     rdi, rbx
        lea     rsi, [rip + on_translation]
        call    qemu_plugin_register_vcpu_tb_trans_cb@PLT
        mov     rdi, rbx
        lea     rsi, [rip + on_system_call]
        call    qemu_plugin_register_vcpu_syscall_cb@PLT
        xor     eax, eax
        pop     rbx
        ret

# void on_translation(id, block) {
#   register_vcpu_tb_exec_inline_per_vcpu(block, INLINE_ADD_U64, (u64){counts, 0}, tb_n_insns(block));
# }
on_translation:
        push    rbx
        mov     rbx, rsi
        mov     rdi, rsi
        call    qemu_plugin_tb_n_insns@PLT
        mov     rdi, rbx
        mov     esi, INLINE_ADD_U64
        mov     rdx, [rip + counts]
        xor     ecx, ecx
        mov     r8, rax
        call    qemu_plugin_register_vcpu_tb_exec_inline_per_vcpu@PLT
        pop     rbx
        ret

# void on_system_call(id, thread, number, descriptor, ...) {
#   if (number == READ_COUNT) write(descriptor, scoreboard_find(counts, thread), 8);
# }
on_system_call:
        cmp     rdx, READ_COUNT
        jne     1f
        push    rbx
        mov     rbx, rcx
        mov     rdi, [rip + counts]
        call    qemu_plugin_scoreboard_find@PLT
        mov     edi, ebx
        mov     rsi, rax
        mov     edx, 8
        call    write@PLT
        pop     rbx
1:      ret

        .section .note.GNU-stack, "", @progbits
