; The team of threads that runs one call. team.py lays out the same structure.
;
; Each thread calls tw_join, unless one calls tw_lead. The first to arrive leads: it runs the entry function, and offers
; each kernel's tasks through tw_run. A thread's share is the same part of every kernel, so what it wrote is in its own
; cache when it is next read. A thread that has done its share takes from the far end of the others'. No step waits for
; a particular thread, so one that comes late, or never, does no harm.

%team = type {
  [8 x i64],                          ; 0: how many of the kernel's tasks are done, on a cache line of its own
  i64, ptr, ptr, i64, [4 x i64],      ; 1: the offers so far, or -1 at the end of the call; 2: the kernel;
                                      ; 3: its arguments; 4: the number of its call in the program's text, or -1 for a copy
  i64, ptr, i64, ptr, ptr, i64, i64,  ; 6: threads; 7: scratch memory; 8: its size for one thread; 9: the entry;
                                      ; 10: its buffers; 11: the check that failed, or 0; 12: threads that have joined
  ptr, i64, i64, i64, [5 x ptr],      ; 13: a log to fill, or null; 14: the records that it holds; 15: records so far;
                                      ; 16: 1 if the caller may give the call up, and 2 once it has;
                                      ; 17: the values of the program's parameters, and padding
  [0 x [8 x i64]]                     ; 18: each thread's share: its first task, and in the high half the one past its last
}
%record = type {i64, i64, i64, i64}   ; the call; the thread, or -1 for the whole kernel; the ticks at the start and end

declare i32 @tw_yield()
declare i32 @tw_nap(i32)

; Spins at first, then gives way to other threads, then sleeps.
define internal i64 @tw_wait(i64 %waits) noinline {
  %patient = icmp ult i64 %waits, 2048
  br i1 %patient, label %spin, label %tired
spin:
  call void @tw_pause()
  br label %end
tired:
  %awake = icmp ult i64 %waits, 4096
  br i1 %awake, label %yield, label %sleep
yield:
  call i32 @tw_yield()
  br label %end
sleep:
  call i32 @tw_nap(i32 1)
  br label %end
end:
  %more = add i64 %waits, 1
  ret i64 %more
}

; The time, if the team keeps a log.
define internal i64 @tw_now(ptr %team) noinline {
  %log.p = getelementptr %team, ptr %team, i32 0, i32 13
  %log = load ptr, ptr %log.p
  %off = icmp eq ptr %log, null
  br i1 %off, label %never, label %read
never:
  ret i64 0
read:
  %ticks = call i64 @tw_ticks()
  ret i64 %ticks
}

define internal void @tw_record(ptr %team, i64 %thread, i64 %start) noinline {
  %log.p = getelementptr %team, ptr %team, i32 0, i32 13
  %log = load ptr, ptr %log.p
  %call.p = getelementptr %team, ptr %team, i32 0, i32 4
  %call = load i64, ptr %call.p
  %off = icmp eq ptr %log, null
  %copy = icmp slt i64 %call, 0
  %skip = or i1 %off, %copy
  br i1 %skip, label %end, label %count
count:
  %room.p = getelementptr %team, ptr %team, i32 0, i32 14
  %used.p = getelementptr %team, ptr %team, i32 0, i32 15
  %now = call i64 @tw_ticks()
  %room = load i64, ptr %room.p
  %place = atomicrmw add ptr %used.p, i64 1 monotonic
  %fits = icmp ult i64 %place, %room
  br i1 %fits, label %write, label %end
write:
  %a = insertvalue %record poison, i64 %call, 0
  %b = insertvalue %record %a, i64 %thread, 1
  %c = insertvalue %record %b, i64 %start, 2
  %d = insertvalue %record %c, i64 %now, 3
  %record.p = getelementptr %record, ptr %log, i64 %place
  store %record %d, ptr %record.p
  br label %end
end:
  ret void
}

; A call that may be given up runs its tasks one by one. From then on none runs, so none reads what was left undone.
define internal void @tw_tasks(ptr %team, i64 %thread, i64 %begin, i64 %stop) noinline {
start:
  %patience.p = getelementptr %team, ptr %team, i32 0, i32 16
  %kernel.p = getelementptr %team, ptr %team, i32 0, i32 2
  %arguments.p = getelementptr %team, ptr %team, i32 0, i32 3
  %all.p = getelementptr %team, ptr %team, i32 0, i32 7
  %size.p = getelementptr %team, ptr %team, i32 0, i32 8
  %kernel = load ptr, ptr %kernel.p
  %arguments = load ptr, ptr %arguments.p
  %all = load ptr, ptr %all.p
  %size = load i64, ptr %size.p
  %offset = mul i64 %size, %thread
  %scratch = getelementptr i8, ptr %all, i64 %offset
  %count = sub i64 %stop, %begin
  %began = call i64 @tw_now(ptr %team)
  br label %look
look:
  %first = phi i64 [%begin, %start], [%past, %run]
  %patience = load atomic i64, ptr %patience.p acquire, align 8
  %given.up = icmp eq i64 %patience, 2
  br i1 %given.up, label %end, label %run
run:
  %whole = icmp eq i64 %patience, 0
  %step = select i1 %whole, i64 %count, i64 1
  %past = add i64 %first, %step
  call void %kernel(ptr %arguments, i64 %first, i64 %past, ptr %scratch, ptr %team)
  %finished = icmp eq i64 %past, %stop
  br i1 %finished, label %end, label %look
end:
  call void @tw_record(ptr %team, i64 %thread, i64 %began)
  ret void
}

; Empties each share in turn, a quarter of what is left at a time, so that the threads end together. The kernel is read
; only once a claim has succeeded, and cannot change until those tasks are counted as done.
define internal void @tw_work(ptr %team, i64 %thread) noinline {
start:
  %threads.p = getelementptr %team, ptr %team, i32 0, i32 6
  %threads = load i64, ptr %threads.p
  br label %look
look:
  %step = phi i64 [0, %start], [%step, %claim], [%step, %run], [%further, %move]
  %ran = phi i64 [0, %start], [%ran, %claim], [%more, %run], [%ran, %move]
  %around = add i64 %thread, %step
  %owner = urem i64 %around, %threads
  %share.p = getelementptr %team, ptr %team, i32 0, i32 18, i64 %owner
  %share = load atomic i64, ptr %share.p monotonic, align 8
  %first = and i64 %share, u0xFFFFFFFF
  %past = lshr i64 %share, 32
  %left = sub i64 %past, %first
  %any = icmp sgt i64 %left, 0
  br i1 %any, label %claim, label %move
claim:
  %quarter = lshr i64 %left, 2
  %count = call i64 @llvm.umax.i64(i64 %quarter, i64 1)
  %own = icmp eq i64 %step, 0
  %from.front = add i64 %share, %count
  %high = shl i64 %count, 32
  %from.back = sub i64 %share, %high
  %rest = select i1 %own, i64 %from.front, i64 %from.back
  %outcome = cmpxchg ptr %share.p, i64 %share, i64 %rest acq_rel monotonic
  %won = extractvalue {i64, i1} %outcome, 1
  br i1 %won, label %run, label %look
run:
  %back = sub i64 %past, %count
  %begin = select i1 %own, i64 %first, i64 %back
  %stop = add i64 %begin, %count
  call void @tw_tasks(ptr %team, i64 %thread, i64 %begin, i64 %stop)
  %more = add i64 %ran, %count
  br label %look
move:
  %further = add i64 %step, 1
  %all = icmp eq i64 %further, %threads
  br i1 %all, label %finish, label %look
finish:
  %idle = icmp eq i64 %ran, 0
  br i1 %idle, label %end, label %report
report:
  atomicrmw add ptr %team, i64 %ran release
  br label %end
end:
  ret void
}

; The leader offers a kernel's tasks, takes its share, and waits for the rest.
define void @tw_run(ptr %team, ptr %kernel, ptr %arguments, i64 %tasks, i64 %call) noinline {
start:
  %offers.p = getelementptr %team, ptr %team, i32 0, i32 1
  %kernel.p = getelementptr %team, ptr %team, i32 0, i32 2
  %arguments.p = getelementptr %team, ptr %team, i32 0, i32 3
  %call.p = getelementptr %team, ptr %team, i32 0, i32 4
  %threads.p = getelementptr %team, ptr %team, i32 0, i32 6
  %began = call i64 @tw_now(ptr %team)
  store ptr %kernel, ptr %kernel.p
  store ptr %arguments, ptr %arguments.p
  store i64 %call, ptr %call.p
  %threads = load i64, ptr %threads.p
  %busy = call i64 @llvm.umin.i64(i64 %threads, i64 %tasks)
  switch i64 %busy, label %divide [i64 0, label %end  i64 1, label %alone]
alone:
  call void @tw_tasks(ptr %team, i64 0, i64 0, i64 %tasks)
  br label %end
divide:
  store atomic i64 0, ptr %team monotonic, align 8
  br label %deal
deal:
  %owner = phi i64 [0, %divide], [%next, %deal]
  %first = phi i64 [0, %divide], [%past, %deal]
  %next = add i64 %owner, 1
  %scaled = mul i64 %next, %tasks
  %past = udiv i64 %scaled, %busy
  %high = shl i64 %past, 32
  %share = or i64 %high, %first
  %share.p = getelementptr %team, ptr %team, i32 0, i32 18, i64 %owner
  store atomic i64 %share, ptr %share.p release, align 8
  %dealt = icmp eq i64 %next, %busy
  br i1 %dealt, label %offer, label %deal
offer:
  %offers = load atomic i64, ptr %offers.p monotonic, align 8
  %one.more = add i64 %offers, 1
  store atomic i64 %one.more, ptr %offers.p release, align 8
  call void @tw_work(ptr %team, i64 0)
  br label %look
look:
  %waits = phi i64 [0, %offer], [%more, %wait]
  %done = load atomic i64, ptr %team acquire, align 8
  %finished = icmp eq i64 %done, %tasks
  br i1 %finished, label %end, label %wait
wait:
  %more = call i64 @tw_wait(i64 %waits)
  br label %look
end:
  call void @tw_record(ptr %team, i64 -1, i64 %began)
  ret void
}

; Keeps the first failure, since later ones may be its consequences.
define void @tw_fail(ptr %team, i64 %check) noinline cold {
  %status.p = getelementptr %team, ptr %team, i32 0, i32 11
  cmpxchg ptr %status.p, i64 0, i64 %check monotonic monotonic
  ret void
}

define i1 @tw_failed(ptr %team) noinline {
  %status.p = getelementptr %team, ptr %team, i32 0, i32 11
  %status = load atomic i64, ptr %status.p monotonic, align 8
  %failed = icmp ne i64 %status, 0
  ret i1 %failed
}

define void @tw_lead(ptr %team) {
  %offers.p = getelementptr %team, ptr %team, i32 0, i32 1
  %entry.p = getelementptr %team, ptr %team, i32 0, i32 9
  %buffers.p = getelementptr %team, ptr %team, i32 0, i32 10
  %entry = load ptr, ptr %entry.p
  %buffers = load ptr, ptr %buffers.p
  call void %entry(ptr %buffers, ptr %team)
  store atomic i64 -1, ptr %offers.p release, align 8
  ret void
}

define void @tw_join(ptr %team) {
start:
  %offers.p = getelementptr %team, ptr %team, i32 0, i32 1
  %joined.p = getelementptr %team, ptr %team, i32 0, i32 12
  %thread = atomicrmw add ptr %joined.p, i64 1 monotonic
  %leads = icmp eq i64 %thread, 0
  br i1 %leads, label %lead, label %look
lead:
  call void @tw_lead(ptr %team)
  ret void
look:
  %waits = phi i64 [0, %start], [0, %work], [%more, %wait]
  %seen = phi i64 [0, %start], [%offers, %work], [%seen, %wait]
  %offers = load atomic i64, ptr %offers.p acquire, align 8
  %over = icmp slt i64 %offers, 0
  br i1 %over, label %end, label %open
open:
  %same = icmp eq i64 %offers, %seen
  br i1 %same, label %wait, label %work
work:
  call void @tw_work(ptr %team, i64 %thread)
  br label %look
wait:
  %more = call i64 @tw_wait(i64 %waits)
  br label %look
end:
  ret void
}

define i64 @tw_clock() {
  %ticks = call i64 @tw_ticks()
  ret i64 %ticks
}

; A whole call, with the team on the stack. The frame has, as a team does from its field 6: the threads, the scratch
; memory, its size for one thread, and the entry. Then come the parameters' values, OpenMP's function that starts threads
; and waits for them all, and the buffers.
define i64 @tw_call(ptr %frame) {
start:
  %threads = load i64, ptr %frame, align 1
  %end = getelementptr %team, ptr null, i32 0, i32 18, i64 %threads
  %bytes = ptrtoint ptr %end to i64
  %team = alloca i8, i64 %bytes, align 64
  call void @llvm.memset.p0.i64(ptr %team, i8 0, i64 %bytes, i1 false)
  %threads.p = getelementptr %team, ptr %team, i32 0, i32 6
  %buffers.p = getelementptr %team, ptr %team, i32 0, i32 10
  %status.p = getelementptr %team, ptr %team, i32 0, i32 11
  %sizes.p = getelementptr %team, ptr %team, i32 0, i32 17
  call void @llvm.memcpy.p0.p0.i64(ptr %threads.p, ptr %frame, i64 32, i1 false)
  %sizes.f = getelementptr ptr, ptr %frame, i64 4
  %parallel.f = getelementptr ptr, ptr %frame, i64 5
  %buffers = getelementptr ptr, ptr %frame, i64 6
  %sizes = load ptr, ptr %sizes.f
  store ptr %sizes, ptr %sizes.p
  store ptr %buffers, ptr %buffers.p
  %only = icmp eq i64 %threads, 1
  br i1 %only, label %alone, label %together
alone:
  call void @tw_lead(ptr %team)
  br label %done
together:
  %parallel = load ptr, ptr %parallel.f
  %count = trunc i64 %threads to i32
  call void %parallel(ptr @tw_join, ptr %team, i32 %count, i32 0)
  br label %done
done:
  %status = load i64, ptr %status.p
  ret i64 %status
}

; A kernel whose arguments are a source, a target and their bytes. Each task copies 256 KiB.
define internal void @tw_copy_tasks(ptr %arguments, i64 %first, i64 %end, ptr %scratch, ptr %team) {
  %target.p = getelementptr ptr, ptr %arguments, i64 1
  %bytes.p = getelementptr ptr, ptr %arguments, i64 2
  %source = load ptr, ptr %arguments
  %target = load ptr, ptr %target.p
  %bytes = load i64, ptr %bytes.p
  %start = shl i64 %first, 18
  %past = shl i64 %end, 18
  %stop = call i64 @llvm.umin.i64(i64 %past, i64 %bytes)
  %count = sub i64 %stop, %start
  %from = getelementptr i8, ptr %source, i64 %start
  %to = getelementptr i8, ptr %target, i64 %start
  call void @llvm.memcpy.p0.p0.i64(ptr %to, ptr %from, i64 %count, i1 false)
  ret void
}

define void @tw_copy(ptr %team, ptr %source, ptr %target, i64 %bytes) {
  %arguments = alloca [3 x ptr]
  %target.p = getelementptr ptr, ptr %arguments, i64 1
  %bytes.p = getelementptr ptr, ptr %arguments, i64 2
  store ptr %source, ptr %arguments
  store ptr %target, ptr %target.p
  store i64 %bytes, ptr %bytes.p
  %rounded = add i64 %bytes, 262143
  %tasks = lshr i64 %rounded, 18
  call void @tw_run(ptr %team, ptr @tw_copy_tasks, ptr %arguments, i64 %tasks, i64 -1)
  ret void
}
