//! The index behind its lock, and the subscribers that hear of its changes.

use std::sync::Arc;

use parking_lot::{RecursiveRwLock, RecursiveRwLockReadGuard, RwLock};
use tenon_runtime::{Queue, WriteGate};
use tenon_state::{Change, Index, Transition};
use tokio::sync::Notify;

type Subscriber = Box<dyn Fn(&Change) + Send + Sync>;

pub struct Store {
    index: RecursiveRwLock<Index>,
    subscribers: RwLock<Vec<Subscriber>>,
    gate: WriteGate,
    on_transition: Box<dyn Fn(Transition) + Send + Sync>,
}

impl Store {
    pub fn new(gate: WriteGate, on_transition: impl Fn(Transition) + Send + Sync + 'static) -> Self {
        let on_transition = Box::new(on_transition);
        Self { index: RecursiveRwLock::default(), subscribers: RwLock::default(), gate, on_transition }
    }

    /// Hold the guard only briefly: the watches wait for it.
    pub fn index(&self) -> RecursiveRwLockReadGuard<'_, Index> {
        self.index.read()
    }

    /// Changes the index, passes the pause on to the gate, and tells the subscribers.
    pub fn update<T>(&self, change: impl FnOnce(&mut Index) -> T) -> T {
        let (result, (changes, transitions)) = {
            let mut index = self.index.write();
            let result = change(&mut index);
            self.gate.set_pause(index.pause());
            (result, index.take_changes(tenon_runtime::now()))
        };
        // A standby's watches see the same transitions, and must not count them.
        transitions.into_iter().filter(|_| self.gate.is_leading()).for_each(&self.on_transition);
        for subscriber in self.subscribers.read().iter() {
            changes.iter().for_each(subscriber);
        }
        result
    }

    /// `subscriber` runs on the watch's task, so it should only wake something.
    pub fn subscribe(&self, subscriber: impl Fn(&Change) + Send + Sync + 'static) {
        self.subscribers.write().push(Box::new(subscriber));
    }

    /// Notified of each change that `matters`.
    pub fn waker(&self, matters: fn(&Change) -> bool) -> Arc<Notify> {
        let waker = Arc::new(Notify::new());
        let subscriber = waker.clone();
        self.subscribe(move |change| {
            if matters(change) {
                subscriber.notify_one();
            }
        });
        waker
    }

    /// A queue that gets each name that `name_of` finds in a change.
    pub fn queue(&self, name_of: fn(&Change) -> Option<&String>) -> Arc<Queue> {
        let queue = Arc::new(Queue::default());
        let subscriber = queue.clone();
        self.subscribe(move |change| name_of(change).into_iter().for_each(|name| subscriber.add(name)));
        queue
    }

    /// A queue that starts with every claim, and gets each one that changes.
    pub fn claim_queue(&self) -> Arc<Queue> {
        let queue = self.queue(|change| if let Change::Claim(name) = change { Some(name) } else { None });
        self.index().claims().for_each(|claim| queue.add(claim.name()));
        queue
    }
}
