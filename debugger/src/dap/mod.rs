//! The Debug Adapter Protocol, by which editors drive a [`ScriptSession`].
//!
//! This file has the conversation and whatever moves the session. `target` answers the questions
//! about a paused one, and `wire` frames the messages.

mod target;
mod wire;

use std::collections::VecDeque;
use std::io::{self, BufReader, Read, Write};
use std::sync::mpsc::{self, Receiver};
use std::{iter, thread};

use relog_replay::Output;
use serde_json::{Value, json};

use crate::script::{Direction, Pause, Stride};
use crate::{Error, Result, User};
use target::{Answer, Target};
use wire::Sender;

/// Serves one client until it disconnects.
pub fn serve_dap(input: impl Read + Send + 'static, output: impl Write + 'static) -> Result<()> {
    // A thread reads, so that `pause` is seen while the replay runs.
    let (forward, incoming) = mpsc::channel();
    let mut input = BufReader::new(input);
    thread::spawn(move || {
        iter::from_fn(|| wire::read(&mut input).transpose()).try_for_each(|it| forward.send(it))
    });
    let sender = Sender { output: Box::new(output), sent: 0 };
    let client = Client { sender, incoming, waiting: VecDeque::new() };
    Adapter { client, target: None, stops_on_entry: true }.serve().map_err(|error| {
        match error.kind() {
            io::ErrorKind::InvalidData => Error::AdapterProtocol(error.to_string()),
            _ => Error::ClientGone(error),
        }
    })
}

struct Client {
    sender: Sender,
    incoming: Receiver<io::Result<Value>>,
    /// What came while the replay ran.
    waiting: VecDeque<io::Result<Value>>,
}

impl Client {
    fn event(&mut self, name: &str, body: Value) -> io::Result<()> {
        self.sender.send(json!({ "type": "event", "event": name, "body": body }))
    }

    fn respond(&mut self, request: &Value, answer: Answer) -> io::Result<()> {
        let mut response = json!({
            "type": "response",
            "request_seq": request["seq"],
            "command": request["command"],
            "success": answer.is_ok(),
        });
        match answer {
            Ok(body) => response["body"] = body,
            Err(error) => response["message"] = error.to_string().into(),
        }
        self.sender.send(response)
    }
}

impl User for Client {
    fn interrupts(&mut self) -> bool {
        self.waiting.extend(self.incoming.try_iter());
        let stops =
            |request: &Value| request["command"] == "pause" || request["command"] == "disconnect";
        self.waiting.iter().any(|message| message.as_ref().map_or(true, stops))
    }

    fn show(&mut self, output: &Output) {
        // If the client has gone, the next message says so.
        _ = self.event(
            "output",
            json!({ "category": "stdout", "output": String::from_utf8_lossy(&output.bytes) }),
        );
    }
}

struct Adapter {
    client: Client,
    target: Option<Target>,
    stops_on_entry: bool,
}

impl Adapter {
    fn serve(mut self) -> io::Result<()> {
        while let Some(request) =
            self.client.waiting.pop_front().or_else(|| self.client.incoming.recv().ok())
        {
            let request = request?;
            if request["command"] == "disconnect" {
                return self.client.respond(&request, Ok(json!({})));
            }
            self.handle(&request)?;
        }
        Ok(())
    }

    fn handle(&mut self, request: &Value) -> io::Result<()> {
        let (command, arguments) =
            (request["command"].as_str().unwrap_or_default(), &request["arguments"]);
        let (stride, direction) = match (command, &mut self.target) {
            ("initialize", _) => return self.client.respond(request, Ok(capabilities())),
            ("launch", _) => return self.launch(request),
            (_, None) => {
                return self.client.respond(request, Err("no recording has been launched".into()));
            }
            ("configurationDone", Some(target)) if self.stops_on_entry => {
                let thread = target.session.current_thread().0;
                self.client.respond(request, Ok(json!({})))?;
                return self
                    .client
                    .event("stopped", json!({ "reason": "entry", "threadId": thread }));
            }
            ("configurationDone" | "continue", _) => (Stride::Continue, Direction::Forwards),
            ("next", _) => (Stride::Next, Direction::Forwards),
            ("stepIn", _) => (Stride::Step, Direction::Forwards),
            ("stepOut", _) => (Stride::Finish, Direction::Forwards),
            ("stepBack", _) => (Stride::Next, Direction::Backwards),
            ("reverseContinue", _) => (Stride::Continue, Direction::Backwards),
            (_, Some(target)) => {
                return self.client.respond(request, target.answer(command, arguments));
            }
        };
        self.client.respond(request, Ok(json!({ "allThreadsContinued": true })))?;
        self.go(stride, direction, arguments)
    }

    fn launch(&mut self, request: &Value) -> io::Result<()> {
        match Target::launch(&request["arguments"]) {
            Err(error) => self.client.respond(request, Err(error)),
            Ok(target) => {
                self.target = Some(target);
                self.stops_on_entry = request["arguments"]["stopOnEntry"] != false;
                self.client.respond(request, Ok(json!({})))?;
                self.client.event("initialized", json!({}))
            }
        }
    }

    fn go(&mut self, stride: Stride, direction: Direction, arguments: &Value) -> io::Result<()> {
        let Some(target) = &mut self.target else { return Ok(()) };
        target.forget_handles();
        let thread = target.thread(arguments);
        let (reason, description) =
            match target.session.go(stride, direction, thread, &mut self.client) {
                Ok(Pause::Stepped) => ("step", None),
                Ok(Pause::Breakpoint(_)) => ("breakpoint", None),
                Ok(Pause::Exception(text)) => ("exception", Some(text)),
                Ok(Pause::Start) => ("entry", Some("the first line".into())),
                Ok(Pause::End) => ("pause", Some("the last line".into())),
                Ok(Pause::Interrupted) => ("pause", None),
                Err(error) => {
                    self.client.event(
                        "output",
                        json!({ "category": "important", "output": format!("{error}\n") }),
                    )?;
                    return self.client.event("terminated", json!({}));
                }
            };
        let thread = target.session.current_thread().0;
        let mut body = json!({ "reason": reason, "threadId": thread, "allThreadsStopped": true });
        if let Some(description) = description {
            body["description"] = description.into();
        }
        self.client.event("stopped", body)
    }
}

fn capabilities() -> Value {
    json!({
        "supportsConfigurationDoneRequest": true,
        "supportsFunctionBreakpoints": true,
        "supportsStepBack": true,
        "supportsEvaluateForHovers": true,
        "exceptionBreakpointFilters": [{ "filter": "raised", "label": "Raised exceptions" }],
    })
}
