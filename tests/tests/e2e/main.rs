//! End-to-end tests of the `relog` binary, a module for each topic. They are one program so that it
//! links once and shares recordings. Run one topic with `cargo test --test e2e TOPIC::`.

mod allow;
mod clock;
mod compatibility;
mod damage;
mod debug;
mod demo;
mod disks;
mod doctor;
mod durability;
mod exact;
mod failures;
mod flight;
mod format;
mod guest_text;
mod history;
mod hot_heap;
mod images;
mod kernels;
mod large_memory;
mod network;
mod outside;
mod positions;
mod processes;
mod real_programs;
mod redact;
mod release;
mod rootfs;
mod running;
mod segments;
mod services;
mod settings;
mod stages;
mod stock_kvm;
mod stopping;
mod web;
